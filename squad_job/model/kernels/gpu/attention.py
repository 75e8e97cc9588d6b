"""Attention that is not fused, for rows of a static width, with a gradient that moves few bytes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from squad_job.model.kernels.dropout import DropoutSite, unsigned
from squad_job.model.kernels.gradients import WithGradient, custom_gradient
from squad_job.model.kernels.layouts import Rows, sizes
from squad_job.model.kernels.operands import to_fp32
from squad_job.model.kernels.plain.attention import attention_mask
from squad_job.model.kernels.positions import MASKED, Pattern, Product, RelativeBias, central_rows, with_relative_bias

if TYPE_CHECKING:
    from squad_job.model.kernels.gpu.kernels import GpuKernels


def attend_in_rows(kernels: "GpuKernels", qkv: Sequence[tf.Tensor], grid: Rows, pattern: Pattern) -> tf.Tensor:
    """Attends within packed rows, from q, k, v of [width * rows, hidden]. It saves one tensor of probabilities."""
    (rows, width), hidden, heads = grid.segments.shape, qkv[0].shape[-1], pattern.heads
    site = pattern.dropout
    # A dropped weight is stored negative, and too small to count in a product, so one tensor holds the weights with
    # and without dropout. fp16 lacks the range for that.
    vanishing = 1.0 if kernels.dtype == tf.float16 else 2.0**-64

    def kept(signed: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(signed) if site and vanishing == 1 else signed

    def by_head(x: tf.Tensor) -> tf.Tensor:  # [slots, hidden] -> [rows * heads, width, head_dim]
        return tf.transpose(tf.reshape(x, [width, rows * heads, hidden // heads]), [1, 0, 2])

    def from_heads(x: tf.Tensor) -> tf.Tensor:  # the inverse of `by_head`
        return tf.reshape(tf.transpose(x, [1, 0, 2]), [width * rows, hidden])

    def per_head(x: tf.Tensor) -> tf.Tensor:  # [width, rows * heads, head_dim] in float32, with no transpose
        return to_fp32(tf.reshape(x, [width, rows * heads, hidden // heads]))

    @custom_gradient
    def attend(*inputs: tf.Tensor) -> WithGradient:
        query, key, value = map(by_head, inputs[:3])
        tables = dict(zip(pattern.relative_bias, inputs[3:], strict=True))
        segments = tf.repeat(grid.segments, heads, 0)
        scores = to_fp32(kernels.matmul(query, key, transpose_b=True))
        scores = with_relative_bias(scores, query, key, tables, kernels.matmul)
        scores = tf.where(attention_mask(segments, pattern), scores, MASKED)
        if site:
            # The hash keeps XLA from making the softmax one GPU kernel. Dividing the result instead saves a pass.
            exps = tf.exp(scores - kernels.behind_barrier(tf.reduce_max(scores, -1, keepdims=True))[0])
            signed = kernels.stored(exps * tf.where(_dropout_mask(site, grid, heads) > 0, 1.0, -vanishing))
            divisors = tf.transpose(tf.reduce_sum(exps, -1, keepdims=True), [1, 0, 2]) * (1 - site.rate)
        else:
            signed = kernels.stored(tf.nn.softmax(scores))

        attended = from_heads(kernels.matmul(kept(signed), value))
        attended = kernels.stored(tf.reshape(per_head(attended) / divisors, attended.shape) if site else attended)

        def gradient(d_attended: tf.Tensor) -> tuple[tf.Tensor, ...]:
            d_out, factors = per_head(d_attended) / divisors if site else per_head(d_attended), to_fp32(signed)
            exps = factors * tf.where(factors > 0, 1 - site.rate, (site.rate - 1) / vanishing) if site else factors
            # The softmax gradient's row sums are cheaper over head_dim than over the keys.
            row_sums = tf.transpose(tf.reduce_sum(d_out * per_head(attended), -1, keepdims=True), [1, 0, 2])
            d_out = by_head(kernels.stored(d_out))
            d_scores = to_fp32(kernels.matmul(d_out, value, transpose_b=True)) * kept(factors) - exps * row_sums
            d_qkv = [
                kernels.matmul(d_scores, key),
                kernels.matmul(d_scores, query, transpose_a=True),
                kernels.matmul(kept(signed), d_out, transpose_a=True),
            ]
            d_tables = _relative_bias_gradients(kernels.downcast(d_scores), [query, key], d_qkv, tables, kernels.matmul)
            return *map(from_heads, d_qkv), *d_tables

        return attended, gradient

    tiled = (kernels.rearranged(lambda x: tf.tile(x, [rows, 1, 1]), table) for table in pattern.relative_bias.values())
    return attend(*qkv, *tiled)


def _dropout_mask(site: DropoutSite, grid: Rows, heads: int) -> tf.Tensor:  # [rows * heads, width, width]
    positions, lengths = unsigned(grid.positions)[:, None], unsigned(grid.lengths)[:, None]
    starts = (unsigned(tf.range(heads))[:, None] * lengths + positions) * lengths  # [rows, heads, width]
    mask = site.mask(grid.keys[:, None, :, None], starts[..., None] + positions[:, :, None])
    return tf.reshape(mask, [-1, *mask.shape[2:]])


def _relative_bias_gradients(
    d_scores: tf.Tensor, qkv: list[tf.Tensor], d_qkv: list[tf.Tensor], tables: RelativeBias, matmul: Product
) -> list[tf.Tensor]:
    """Adds the relative position bias's gradient to those of q and k in `d_qkv`, and returns the tables' gradients."""
    d_tables, width = [], sizes(d_scores)[-1]
    for side, table in tables.items():
        n = int(side == "key")
        d_product = _relative_unshift(tf.linalg.matrix_transpose(d_scores) if n else d_scores)
        d_qkv[n] += matmul(d_product, central_rows(table, width))
        unused = sizes(table)[-2] // 2 - width
        d_tables.append(tf.pad(matmul(d_product, qkv[n], transpose_a=True), [[0, 0], [unused, unused], [0, 0]]))
    return d_tables


def _relative_unshift(x: tf.Tensor) -> tf.Tensor:
    """Scatters [count, i, j] back to [count, i, width + j - i], for tokens i and j, reversing `_relative_shift`."""
    count, width, _ = sizes(x)
    in_one_row = tf.reshape(tf.pad(x, [[0, 0], [0, 0], [0, width - 1]]), [count, -1])
    return tf.reshape(tf.pad(in_one_row, [[0, 0], [width, 0]]), [count, width, 2 * width])
