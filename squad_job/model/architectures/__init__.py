"""One file for each `model_type`, named after it. Each has an `ARCHITECTURE`, and is found by being here."""
