"""Prepares the prompts and target answers of the generative task."""
