"""Holds the demo, and a small sample about a fictional town that a language model wrote and labelled."""
