"""The page that shows where a model goes wrong."""
