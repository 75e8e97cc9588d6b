"""Prompts, and the answers that a model is to write after them."""
