"""Attention over windows that lie end to end, in float32, for one block of a window's queries at a time.

It keeps no scores: the backward pass computes them again. So memory grows with a window's length, not with its square.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.dropout import DropoutSite, unsigned
from squad_job.model.kernels.gradients import WithGradient, custom_gradient, gradients_of
from squad_job.model.kernels.layouts import Flat
from squad_job.model.kernels.operands import to_fp32
from squad_job.model.kernels.positions import MASKED, Pattern, with_relative_bias

_BLOCK = 256


def block_by_block(qkv: Sequence[tf.Tensor], flat: Flat, pattern: Pattern, site: DropoutSite | None) -> tf.Tensor:
    """Attends from queries, keys and values of [tokens, features], and returns [tokens, features]."""
    tables = pattern.relative_bias
    size = tf.maximum(flat.longest, 1) if tables else _BLOCK  # The relative position bias needs whole windows.
    by_window = tf.ragged.range(flat.key_counts - flat.query_counts, flat.key_counts, size, row_splits_dtype=tf.int32)
    windows, starts = by_window.value_rowids(), by_window.values
    firsts = tf.cumsum(flat.key_counts, exclusive=True)

    def positions(block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the positions of the block's queries, and of the keys that any of them may see."""
        start, key_count = starts[block], flat.key_counts[windows[block]]
        end, radius = tf.minimum(start + size, key_count), pattern.sliding_radius or key_count
        last = end if pattern.causal else tf.minimum(end + radius, key_count)
        return tf.range(start, end), tf.range(tf.maximum(start - radius, 0), last)

    def tokens(block: tf.Tensor) -> list[tf.Tensor]:
        """Returns the block's row indices into the queries, the keys and the values."""
        slots = (firsts[windows[block]] + each for each in positions(block))
        queries, keys = (each if flat.key_tokens is None else tf.gather(flat.key_tokens, each) for each in slots)
        return [queries, keys, keys]

    def attend(block: tf.Tensor, *own: tf.Tensor) -> tf.Tensor:
        (queries, keys), window = positions(block), windows[block]
        query, key, value = (_by_head(x, pattern.heads, own[0].shape[-1]) for x in own[:3])
        own_tables = dict(zip(tables, own[3:], strict=True))
        scores = with_relative_bias(tf.matmul(query, key, transpose_b=True), query, key, own_tables, tf.matmul)
        if pattern.sliding_radius or pattern.causal:
            scores = tf.where(pattern.sees(queries, keys), scores, MASKED)
        weights = tf.nn.softmax(scores)
        if site:
            rows = (tf.range(pattern.heads)[:, None] * flat.lengths[window] + queries) * flat.lengths[window]
            weights *= site.mask(flat.keys[window], unsigned(rows[..., None] + keys))
        return tf.reshape(tf.transpose(tf.matmul(weights, value), [1, 0, 2]), [-1, own[0].shape[-1]])

    def loop(step: Any, start: Any) -> Any:
        def body(block: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
            return block + 1, step(block, state)

        return tf.while_loop(lambda block, _: block < tf.size(windows), body, (0, start), parallel_iterations=4)[1]

    @custom_gradient
    def attend_to_all(*inputs: tf.Tensor) -> WithGradient:
        def gathered(block: tf.Tensor) -> list[tf.Tensor]:
            return [*map(tf.gather, inputs[:3], tokens(block)), *inputs[3:]]

        def forward(block: tf.Tensor, attended: tf.Tensor) -> tf.Tensor:
            return _added_to_rows(attended, tokens(block)[0], attend(block, *gathered(block)))

        def gradient(d_attended: tf.Tensor) -> list[tf.Tensor]:
            def backward(block: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
                rows = tokens(block)
                found = gradients_of(lambda *own: attend(block, *own), gathered(block), tf.gather(d_attended, rows[0]))
                d_tables = (tf.ensure_shape(a + b, a.shape) for a, b in zip(sums[3:], found[3:], strict=True))
                return [*map(_added_to_rows, sums[:3], rows, found[:3]), *d_tables]

            d_attended = tf.convert_to_tensor(d_attended)  # After a gather, it is sparse.
            return loop(backward, list(map(tf.zeros_like, inputs)))

        return loop(forward, tf.zeros_like(inputs[0])), gradient

    return attend_to_all(*map(to_fp32, (*qkv, *tables.values())))


def _by_head(x: tf.Tensor, heads: int, hidden: int) -> tf.Tensor:
    """Reshapes [tokens, features] to [heads, tokens, head_dim], repeating each key head for its query heads."""
    head_dim = hidden // heads
    by_head = tf.transpose(tf.reshape(x, [-1, x.shape[-1] // head_dim, head_dim]), [1, 0, 2])
    return tf.reshape(tf.stack([by_head] * (hidden // x.shape[-1]), 1), [heads, -1, head_dim])


def _added_to_rows(x: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_add(x, rows[:, None], values)
