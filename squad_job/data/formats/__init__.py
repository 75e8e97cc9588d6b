"""Parses each file format. A module here is found by its `FORMAT`, with no registration."""
