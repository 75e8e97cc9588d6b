"""Finds the header, the columns and the answers in rows of cells, for all formats."""
