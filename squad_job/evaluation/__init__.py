"""Logits to answers, and answers to scores. Numpy only."""
