"""The scores in an output folder: what they are of, scoring again, and comparing two."""
