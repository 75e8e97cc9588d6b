"""Ways to train smaller, cheaper or better models. `base.py` is the seam, and `choosing.py` lists them."""
