"""Ways to train smaller, cheaper or better models. `base.py` is the seam, and each other file is a method."""
