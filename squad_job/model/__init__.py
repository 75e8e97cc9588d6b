"""A model: where it comes from, its weights, its forward pass and its export."""
