"""Hyperparameter search. Each trial runs in processes of its own, so it fails alone and keeps no memory."""
