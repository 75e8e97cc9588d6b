"""Prepares and checks the data of the extractive tasks."""
