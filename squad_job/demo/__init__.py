"""A small sample about a fictional town, written and labelled by a language model, and a run that learns from it."""
