"""The forms in which each kernel is built: one for each precision, and each power of two that a size is rounded to."""

import gzip
import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

IR_FILE = Path(__file__).with_name("ir.json.gz")
ATTENTION_KERNELS = ("attend", "query_gradient", "key_and_value_gradients")
NORM_KERNELS = ("add_and_normalize", "norm_gradients")
TYPES = ("bf16", "fp16", "fp32")
DEPTHS = (32, 64, 128, 256)  # Sizes are rounded up to one of these.
WIDTHS = (512, 1024, 2048, 4096)  # the same for a norm's features


class LayerSizes(NamedTuple):
    """The sizes of a model that the fused kernels are compiled for, apart from the batch's size and dropout rates."""

    hidden: int
    heads: int
    key_heads: int
    depth: int
    reaches: tuple[int | None, ...] = (None,)  # the distinct values of its layers' `Pattern.sliding_radius`
    causal: bool = False
    norm_comes_first: bool = False  # Its layers call `enter_branch`, and not `add_and_normalize`.
    centered: bool = True


class Variant(NamedTuple):
    kernel: str
    narrow: str  # the compute dtype
    residual: str  # the residual's dtype
    rows: int  # how many a program holds at a time: the source's BLOCK or ROWS
    columns: int  # the source's DEPTH or WIDTH
    warps: int

    @property
    def name(self) -> str:
        return f"{self.kernel}_{self.narrow}_{self.residual}_{self.rows}x{self.columns}"


def of_attention(kernel: str, narrow: str, depth: int) -> Variant:
    """Chooses an attention kernel's variant. Its blocks fit 99 KB, the least shared memory of GPUs since the A100."""
    columns = next(size for size in DEPTHS if size >= depth)
    rows = (32 if narrow == "fp32" else 64) // (2 if columns > 128 else 1)
    return Variant(kernel, narrow, narrow, rows, columns, warps=8 if columns > 64 else 4)


def of_norm(kernel: str, narrow: str, residual: str, features: int) -> Variant:
    columns = next(size for size in WIDTHS if size >= features)
    return Variant(kernel, narrow, residual, WIDTHS[-1] // columns, columns, warps=8)


def all_variants() -> list[Variant]:
    types = dict.fromkeys((narrow, residual) for narrow in TYPES for residual in (narrow, "fp32"))
    return [
        *(of_attention(kernel, narrow, size) for kernel in ATTENTION_KERNELS for narrow in TYPES for size in DEPTHS),
        *(of_norm(kernel, *both, size) for kernel in NORM_KERNELS for both in types for size in WIDTHS),
    ]


@cache
def built() -> dict[str, str]:
    """Returns the Triton IR of each variant, by its name."""
    return json.loads(gzip.decompress(IR_FILE.read_bytes()))
