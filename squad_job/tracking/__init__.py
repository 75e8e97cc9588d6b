"""Where a run reports: one callback a file."""
