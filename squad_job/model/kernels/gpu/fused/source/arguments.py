"""The types of the kernels' arguments. `build` reads these names from the annotations.

A scalar becomes a constant before XLA compiles a kernel, so a branch on one costs nothing. A matrix is row-major.
"""

import triton.language as tl

Activations = tl.tensor  # a pointer to values in the compute dtype
Residual = tl.tensor  # a pointer to values in the compute dtype, or in float32
Floats = tl.tensor  # a pointer to float32
Words = tl.tensor  # a pointer to uint32
Int = tl.tensor
Word = tl.tensor
Float = tl.tensor
