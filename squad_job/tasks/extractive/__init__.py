"""Answers a question with one span of its context."""
