"""The chance that an answer is an exact match: its evidence, its fitting, and how far it can be trusted."""
