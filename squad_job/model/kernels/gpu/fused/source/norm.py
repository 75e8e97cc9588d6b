"""Fuses the end of a sublayer into one kernel: its bias, its dropout, the residual, and LayerNorm or RMS norm.

A program holds ROWS whole rows at a time. `streams` [slots, 2] holds each slot's dropout key, with the index of its
first feature already added. A `threshold` of 0 turns dropout off.
"""

from __future__ import annotations

import triton
import triton.language as tl

from squad_job.model.kernels.gpu.fused.source.arguments import Activations, Float, Floats, Int, Residual, Word, Words
from squad_job.model.kernels.gpu.fused.source.dropout import is_kept


@triton.jit
def add_and_normalize(
    branch: Activations, bias: Floats, residual: Residual, scale: Floats, shift: Floats, streams: Words, site: Words,
    totals: Residual, normalized: Activations,
    slots: Int, features: Int, centered: Int, epsilon: Float, threshold: Word, gain: Float,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dropout(branch + bias) + residual, and its norm."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    places, exists = rows.to(tl.int64) * features + columns, (rows < slots) & (columns < features)
    x = tl.load(branch + places, exists, 0.0).to(tl.float32) + tl.load(bias + columns, columns < features, 0.0)
    x = _dropped(x, streams, site, rows, columns, slots, threshold, gain)
    total = x + tl.load(residual + places, exists, 0.0).to(tl.float32)
    unit, _ = _unit(total, columns, features, centered, epsilon)
    y = unit * tl.load(scale + columns, columns < features, 0.0) + tl.load(shift + columns, columns < features, 0.0)
    tl.store(totals + places, total.to(totals.dtype.element_ty), exists)
    tl.store(normalized + places, y.to(normalized.dtype.element_ty), exists)


@triton.jit
def norm_gradients(
    totals: Residual, scale: Floats, streams: Words, site: Words, d_normalized: Activations, d_totals: Residual,
    d_branch: Activations, d_residual: Residual, column_sums: Floats,
    slots: Int, features: Int, centered: Int, epsilon: Float, threshold: Word, gain: Float, has_d_totals: Int,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of the branch and the residual, and partial sums for those of the bias, scale and shift.

    `column_sums` is [programs, 3, features]. `d_totals` is read only with `has_d_totals`.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    weights = tl.load(scale + columns, columns < features, 0.0)
    d_bias = tl.zeros([ROWS, WIDTH], tl.float32)
    d_scale = tl.zeros([ROWS, WIDTH], tl.float32)
    d_shift = tl.zeros([ROWS, WIDTH], tl.float32)
    for begin in range(tl.program_id(0) * ROWS, slots, tl.num_programs(0) * ROWS):
        rows = begin + tl.arange(0, ROWS)[:, None]
        places, exists = rows.to(tl.int64) * features + columns, (rows < slots) & (columns < features)
        total = tl.load(totals + places, exists, 0.0).to(tl.float32)
        d_y = tl.load(d_normalized + places, exists, 0.0).to(tl.float32)
        unit, shrink = _unit(total, columns, features, centered, epsilon)
        d_unit = d_y * weights
        d_total = d_unit - unit * _mean(d_unit * unit, features)
        if centered:
            d_total -= _mean(d_unit, features)
        d_total = tl.where(exists, d_total * shrink, 0.0)
        if has_d_totals:
            d_total += tl.load(d_totals + places, exists, 0.0).to(tl.float32)
        d_x = _dropped(d_total, streams, site, rows, columns, slots, threshold, gain)
        tl.store(d_residual + places, d_total.to(d_residual.dtype.element_ty), exists)
        tl.store(d_branch + places, d_x.to(d_branch.dtype.element_ty), exists)
        d_bias += d_x
        d_scale += tl.where(exists, d_y * unit, 0.0)
        d_shift += d_y

    own = column_sums + tl.program_id(0) * 3 * features + columns
    tl.store(own, tl.sum(d_bias, 0, keep_dims=True), columns < features)
    tl.store(own + features, tl.sum(d_scale, 0, keep_dims=True), columns < features)
    tl.store(own + 2 * features, tl.sum(d_shift, 0, keep_dims=True), columns < features)


@triton.jit
def _unit(
    x: tl.tensor, columns: tl.tensor, features: tl.tensor, centered: tl.tensor, epsilon: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the normalized rows, and the factor that each was multiplied by."""
    if centered:
        x = tl.where(columns < features, x - _mean(x, features), 0.0)
    shrink = tl.rsqrt(_mean(x * x, features) + epsilon)
    return x * shrink, shrink


@triton.jit
def _mean(x: tl.tensor, features: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) / features


@triton.jit
def _dropped(
    x: tl.tensor, streams: tl.tensor, site: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    slots: tl.tensor, threshold: tl.tensor, gain: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if threshold > 0:
        first = tl.load(streams + 2 * rows, rows < slots, 0) + tl.load(site)
        second = tl.load(streams + 2 * rows + 1, rows < slots, 0) + tl.load(site + 1)
        x *= tl.where(is_kept(first, second, columns, threshold), gain, 0.0)
    return x
