"""Ways to smaller, cheaper or better models. Each plugs into a seam of training."""
