"""Files to examples, examples to windows, windows to batches. Numpy only."""
