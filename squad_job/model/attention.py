"""Self-attention with no padding: the one part of the encoder that differs by device.

Both forms take queries (already scaled), keys and values side by side as [slots, 3 * hidden], and return
[slots, hidden].
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.model.dropout import DropoutSite
from squad_job.model.kernels import product

MASKED = -1e9


def packed_attention(qkv: tf.Tensor, batch: Batch, heads: int, site: DropoutSite | None, dtype: tf.DType) -> tf.Tensor:
    """Attends within rows of a fixed width, under a block-diagonal mask. Shapes are static, for XLA."""
    hidden = qkv.shape[-1] // 3
    rows, width = tf.unstack(tf.shape(batch.ids))
    by_head = tf.transpose(tf.reshape(qkv, [rows, width, 3, heads, hidden // heads]), [2, 0, 3, 1, 4])
    query, key, value = tf.unstack(by_head, 3)  # [rows, heads, width, depth]
    same_window = tf.equal(batch.segments[:, None, :, None], batch.segments[:, None, None, :])
    weights = tf.nn.softmax(product(query, key, dtype, transpose_b=True) + tf.where(same_window, 0.0, MASKED))
    attended = product(site(weights) if site else weights, value, dtype)
    return tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, hidden])


def flat_attention(qkv: tf.Tensor, batch: Batch, heads: int, site: DropoutSite | None, dtype: tf.DType) -> tf.Tensor:
    """Attends one window at a time, so nothing is masked.

    A loop each way keeps the graph the same size at any batch size. The products are too small to gain from
    `dtype`, and stay float32.
    """
    hidden = qkv.shape[-1] // 3
    depth = hidden // heads

    def by_head(x: tf.Tensor, window: tf.Tensor) -> tf.Tensor:  # [slots, n * depth] -> [n, length, depth]
        rows = tf.slice(x, [batch.offsets[window], 0], [batch.lengths[window], -1])
        return tf.transpose(tf.reshape(rows, [-1, x.shape[-1] // depth, depth]), [1, 0, 2])

    def by_token(x: tf.Tensor, width: int) -> tf.Tensor:  # [n, length, depth] -> [length, n * depth]
        return tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, width])

    @tf.custom_gradient
    def attend(qkv: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def forward(window: tf.Tensor) -> list[tf.Tensor]:
            query, key, value = tf.split(by_head(qkv, window), 3)
            weights = kept = tf.nn.softmax(tf.matmul(query, key, transpose_b=True))
            if site:
                kept = site.mask(weights, window) * weights
            return [by_token(tf.matmul(kept, value), hidden), weights, kept]

        pieces, all_weights, all_kept = _each_window(forward, batch, results=3)
        attended = tf.reshape(pieces.concat(), [-1, hidden])

        def gradient(d_attended: tf.Tensor) -> tf.Tensor:
            d_attended = tf.ensure_shape(d_attended, [None, hidden])

            def backward(window: tf.Tensor) -> list[tf.Tensor]:
                query, key, value = tf.split(by_head(qkv, window), 3)
                weights, kept, d_out = all_weights.read(window), all_kept.read(window), by_head(d_attended, window)
                # The softmax's row sums are cheaper over the depth than over the keys.
                row_sums = tf.reduce_sum(d_out * by_head(attended, window), -1, keepdims=True)
                d_scores = tf.matmul(d_out, value, transpose_b=True) * kept - weights * row_sums
                d_query, d_key = tf.matmul(d_scores, key), tf.matmul(d_scores, query, transpose_a=True)
                d_value = tf.matmul(kept, d_out, transpose_a=True)
                return [by_token(tf.concat([d_query, d_key, d_value], 0), 3 * hidden)]

            (d_pieces,) = _each_window(backward, batch, results=1)
            return tf.reshape(d_pieces.concat(), [-1, 3 * hidden])

        return attended, gradient

    return attend(qkv)


def _each_window(body: Callable[[tf.Tensor], list[tf.Tensor]], batch: Batch, results: int) -> list[tf.TensorArray]:
    count = tf.size(batch.lengths)

    def step(window: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        return window + 1, [array.write(window, value) for array, value in zip(arrays, body(window), strict=True)]

    empty = [tf.TensorArray(tf.float32, count, infer_shape=False, clear_after_read=False) for _ in range(results)]
    return tf.while_loop(lambda window, _: window < count, step, (0, empty), parallel_iterations=4)[1]
