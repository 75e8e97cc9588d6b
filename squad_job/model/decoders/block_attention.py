"""Causal attention for `flat`, one block of queries at a time. A block meets no key that lies beyond its end.

Queries, keys and values are seen as rows of one head each, so that a single gather finds a block's and sorts them by
head. The queries that share a key head then lie together, and make one product with it.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.model.kernels.attention import in_turn, row_products
from squad_job.model.kernels.dropout import DropoutSite, unsigned
from squad_job.model.kernels.gradients import custom_gradient
from squad_job.model.kernels.layers import Kernels, WithGradient, wide
from squad_job.model.kernels.positions import MASKED, Pattern

STEP = 32  # XLA and oneDNN both compile for each size, so all sizes are multiples of this.
_BLOCK = 256


def rounded_up(size: tf.Tensor) -> tf.Tensor:
    return -(-size // STEP) * STEP


class Blocks(NamedTuple):
    """Stretches of the windows' positions, which together hold each token's query once."""

    windows: Any  # [blocks]
    starts: Any  # [blocks]
    ends: Any  # [blocks]
    query_rows: Any  # [windows, heads, width]: filler's, unless the window is the first to have that token
    key_rows: Any  # [windows, key heads, width]
    results: Any  # [tokens * heads]: where each query's row is among those of all the blocks. Filler's follows them.
    lengths: Any = None  # [windows], for dropout
    keys: Any = None  # [windows, 2], for dropout

    @classmethod
    def of(cls, tokens: tf.Tensor, is_own: tf.Tensor, filler: tf.Tensor, places: tf.Tensor, config: Any) -> "Blocks":
        """`tokens` and `is_own` are [windows, width]. `places` has each token's own window and position."""
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        lengths, own = (tf.math.count_nonzero(each, 1, dtype=tf.int32) for each in (tokens != filler, is_own))
        firsts, beyonds = (lengths - own) // STEP * STEP, rounded_up(lengths)
        by_window = tf.ragged.range(firsts, beyonds, _BLOCK, row_splits_dtype=tf.int32)
        windows, starts = by_window.value_rowids(), by_window.values
        ends = tf.minimum(starts + _BLOCK, tf.gather(beyonds, windows))

        def rows(grid: tf.Tensor, count: int) -> tf.Tensor:
            return grid[:, None] * count + tf.range(count)[:, None]

        window, position = places[:, :1], places[:, 1:]
        block = tf.gather(by_window.row_starts(), window) + (position - tf.gather(firsts, window)) // _BLOCK
        before, size = (tf.gather(each, block) for each in (tf.cumsum(ends - starts, exclusive=True), ends - starts))
        results = before * heads + tf.range(heads) * size + position - tf.gather(starts, block)
        is_real = tf.range(tf.shape(places)[0])[:, None] < filler
        results = tf.where(is_real, results, heads * tf.reduce_sum(ends - starts))
        query_rows = rows(tf.where(is_own, tokens, filler), heads)
        return cls(windows, starts, ends, query_rows, rows(tokens, key_heads), tf.reshape(results, [-1]))


def attend_by_block(
    parts: list[tf.Tensor], blocks: Blocks, pattern: Pattern, site: DropoutSite | None, kernels: Kernels
) -> tf.Tensor:
    """From queries, keys and values. The arithmetic has the type in which they arrive."""
    heads, hidden, dtype = pattern.heads, parts[0].shape[-1], parts[0].dtype
    depth, key_heads, count = hidden // heads, heads * parts[1].shape[-1] // hidden, tf.size(blocks.windows)
    masked = _program(_masked) if kernels.own_programs else _masked
    scores_gradient = _program(_scores_gradient) if kernels.own_programs else _scores_gradient

    def query_rows(block: tf.Tensor) -> tf.Tensor:
        rows = blocks.query_rows[blocks.windows[block], :, blocks.starts[block] : blocks.ends[block]]
        return tf.reshape(rows, [key_heads, -1])

    def key_rows(block: tf.Tensor) -> tf.Tensor:
        return blocks.key_rows[blocks.windows[block], :, : blocks.ends[block]]

    def weights_of(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        scores = tf.matmul(query, key, transpose_b=True)
        by_head = masked(tf.reshape(scores, [heads, -1, tf.shape(key)[1]]), pattern)
        return tf.nn.softmax(tf.reshape(by_head, tf.shape(scores)))

    def dropped(x: tf.Tensor, block: tf.Tensor) -> tf.Tensor:
        if not site:
            return x
        window, end = blocks.windows[block], blocks.ends[block]
        length = blocks.lengths[window]
        starts = (tf.range(heads)[:, None] * length + tf.range(blocks.starts[block], end)) * length
        mask = site.mask(blocks.keys[window], unsigned(starts[..., None] + tf.range(end)))
        return x * tf.cast(tf.reshape(mask, tf.shape(x)), dtype)

    def as_rows(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [-1, depth])

    def by_token(of_blocks: tf.TensorArray) -> tf.Tensor:
        return tf.gather(tf.concat([as_rows(of_blocks.concat()), tf.zeros([1, depth], dtype)], 0), blocks.results)

    @custom_gradient
    def attend(*rows: tf.Tensor) -> WithGradient:
        def gathered(block: tf.Tensor) -> list[tf.Tensor]:
            own = key_rows(block)
            return [tf.gather(rows[0], query_rows(block)), tf.gather(rows[1], own), tf.gather(rows[2], own)]

        def forward(block: tf.Tensor) -> list[tf.Tensor]:
            query, key, value = gathered(block)
            weights = weights_of(query, key)
            return [as_rows(tf.matmul(dropped(weights, block), value)), *[weights] * keeps_weights]

        def gradient(d_attended: tf.Tensor) -> list[tf.Tensor]:
            def backward(block: tf.Tensor) -> list[tf.Tensor]:
                (query, key, value), d_out = gathered(block), tf.gather(d_attended, query_rows(block))
                weights = tf.ensure_shape(kept[0].read(block), [None] * 3) if kept else weights_of(query, key)
                d_weights = dropped(tf.matmul(d_out, value, transpose_b=True), block)
                d_scores = scores_gradient(d_weights, weights, tf.gather(row_sums, query_rows(block)))
                d_key = tf.matmul(d_scores, query, transpose_a=True)
                d_value = tf.matmul(dropped(weights, block), d_out, transpose_a=True)
                return [*map(as_rows, (tf.matmul(d_scores, key), d_key, d_value)), tf.reshape(key_rows(block), [-1])]

            row_sums = kernels.fused(row_products, d_attended, attended)
            d_queries, *d_others, targets = in_turn(backward, count, [dtype] * 3 + [tf.int32])
            add_up = partial(
                tf.math.unsorted_segment_sum, segment_ids=targets.concat(), num_segments=tf.shape(rows[1])[0]
            )
            return [by_token(d_queries), *(tf.cast(add_up(wide(as_rows(each.concat()))), dtype) for each in d_others)]

        keeps_weights = not (kernels.long_windows or kernels.only_answers)
        results, *kept = in_turn(forward, count, [dtype] * (1 + keeps_weights))
        attended = by_token(results)
        return attended, gradient

    return tf.reshape(attend(*map(as_rows, parts)), [-1, hidden])


def _masked(scores: tf.Tensor, pattern: Pattern) -> tf.Tensor:
    """The queries are the last of the keys' tokens."""
    _, queries, keys = tf.unstack(tf.shape(scores))
    is_seen = pattern.sees(tf.range(queries) + (keys - queries), tf.range(keys))
    return tf.where(is_seen, scores, tf.cast(MASKED, scores.dtype))


def _scores_gradient(d_weights: tf.Tensor, weights: tf.Tensor, row_sums: tf.Tensor) -> tf.Tensor:
    return tf.cast((wide(d_weights) - wide(row_sums)[..., None]) * wide(weights), weights.dtype)


@cache
def _program(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return tf.function(function, jit_compile=True, autograph=False)
