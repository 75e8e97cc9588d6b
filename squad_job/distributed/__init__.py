"""Connects the ranks of a job. Few modules may import it: see the contract in pyproject.toml."""
