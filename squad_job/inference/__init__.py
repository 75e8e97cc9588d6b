"""Answers questions with one model or an ensemble, as it stands. It needs no run, and no launcher."""
