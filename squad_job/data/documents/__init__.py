"""Reads PDFs, Word files, web pages and plain text, and finds the passages that match a question."""
