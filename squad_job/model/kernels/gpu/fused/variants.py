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
HEAD_DIMS = (32, 64, 128, 256)  # Sizes are rounded up to one of these.
WIDTHS = (512, 1024, 2048, 4096)  # the same for a norm's features


class LayerSizes(NamedTuple):
    """The sizes of a model that the fused kernels are compiled for, apart from the batch's size and dropout rates."""

    hidden: int
    heads: int
    key_heads: int
    head_dim: int
    sliding_radii: tuple[int | None, ...] = (None,)  # the distinct values of its layers' `Pattern.sliding_radius`
    causal: bool = False
    pre_norm: bool = False  # Its layers call `add_and_prenorm`, and not `add_and_normalize`.
    centered: bool = True


class Variant(NamedTuple):
    kernel: str
    precision: str  # the compute dtype
    residual: str  # the residual's dtype
    rows: int  # how many a program holds at a time: the source's BLOCK or ROWS
    columns: int  # the source's HEAD_DIM or WIDTH
    warps: int

    @property
    def name(self) -> str:
        return f"{self.kernel}_{self.precision}_{self.residual}_{self.rows}x{self.columns}"


def for_attention(kernel: str, precision: str, head_dim: int) -> Variant:
    """Chooses an attention kernel's variant. Its blocks fit 99 KB, the least shared memory of GPUs since the A100."""
    columns = next(size for size in HEAD_DIMS if size >= head_dim)
    rows = (32 if precision == "fp32" else 64) // (2 if columns > 128 else 1)
    return Variant(kernel, precision, precision, rows, columns, warps=8 if columns > 64 else 4)


def for_norm(kernel: str, precision: str, residual: str, features: int) -> Variant:
    columns = next(size for size in WIDTHS if size >= features)
    return Variant(kernel, precision, residual, WIDTHS[-1] // columns, columns, warps=8)


def all_variants() -> list[Variant]:
    types = dict.fromkeys((precision, residual) for precision in TYPES for residual in (precision, "fp32"))
    return [
        *(for_attention(kernel, each, size) for kernel in ATTENTION_KERNELS for each in TYPES for size in HEAD_DIMS),
        *(for_norm(kernel, *both, size) for kernel in NORM_KERNELS for both in types for size in WIDTHS),
    ]


@cache
def built() -> dict[str, str]:
    """Returns the Triton IR of each variant, by its name."""
    return json.loads(gzip.decompress(IR_FILE.read_bytes()))
