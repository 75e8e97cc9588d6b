"""The hash of `kernels/dropout.py`."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def is_kept(first: tl.tensor, second: tl.tensor, indices: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Returns dropout's boolean mask. `first` and `second` are the window's key with the site's offset added."""
    x = first + indices.to(tl.uint32)
    x = (x ^ (x >> 17)) * 0xED5AD4BB + second
    x = (x ^ (x >> 11)) * 0xAC4C1B51
    x = (x ^ (x >> 15)) * 0x31848BAB
    return x >= threshold
