"""Triton kernels for attention and the norms, which XLA compiles and launches as part of a program."""
