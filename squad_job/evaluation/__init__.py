"""Scores answers, gives them confidences and writes the report, for every task."""
