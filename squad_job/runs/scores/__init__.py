"""Describes, replaces and compares the scores in output folders."""
