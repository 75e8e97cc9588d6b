"""The `gpu` back end: the blocks in the forms that XLA compiles best, for static shapes."""
