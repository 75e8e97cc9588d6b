"""Searches hyperparameters. Each trial runs in processes of its own, so it fails alone and leaks no memory."""
