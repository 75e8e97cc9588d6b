"""A run's checkpoints: what they hold, and how they are found, written and rotated."""
