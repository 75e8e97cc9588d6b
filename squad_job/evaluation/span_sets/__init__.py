"""Decodes and scores the sets of answers of --multi_span."""
