"""Estimates the probability that an answer is an exact match, and measures how well calibrated that is."""
