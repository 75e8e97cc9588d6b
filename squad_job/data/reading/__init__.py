"""Reads questions from wherever they are, and checks and repairs their answers' offsets."""
