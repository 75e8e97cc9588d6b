"""The kinds of question answering. `base.py` is the seam, and `choosing.py` picks one for a model."""
