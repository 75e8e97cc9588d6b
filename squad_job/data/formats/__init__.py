"""One file for each format. Each has a `FORMAT`, and is found by being here."""
