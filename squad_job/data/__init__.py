"""Turns files into examples, examples into windows, and windows into batches, with numpy alone."""
