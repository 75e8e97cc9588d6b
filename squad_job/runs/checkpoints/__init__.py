"""Finds, writes and rotates a run's checkpoints."""
