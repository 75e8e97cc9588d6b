"""The `plain` back end: the definition of each block, in ordinary TensorFlow ops."""
