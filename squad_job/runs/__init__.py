"""Manages a run on the disk: its paths, its identity, the rules for resuming it, its checkpoints and its outputs."""
