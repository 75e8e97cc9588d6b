"""Loading and exporting transformers models, and the forward passes that run on their weights."""
