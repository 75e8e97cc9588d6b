"""Self-attention with no padding: the one part of the encoder that differs by device.

All forms take [slots, hidden], with the weights that make queries (already scaled), keys and values of it, and return
[slots, hidden]. They hand their input on too, for the residual, so that its gradient comes back through them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.model.kernels.dropout import DropoutSite, unsigned
from squad_job.model.kernels.gradients import custom_gradient
from squad_job.model.kernels.layers import Kernels, Pair, WithGradient, wide

MASKED = -1e9


class Slots(NamedTuple):
    """What a layer needs to know of a batch.

    The encoder takes the grid column by column. Then each head of each row is a strided matrix, which cuBLAS reads and
    writes where it lies, with no transpose.
    """

    offsets: Any  # [windows]
    lengths: Any  # [windows]
    keys: Any  # [windows, 2], for dropout
    segments: Any  # [rows, width]
    positions: Any  # [rows, width]
    own_lengths: Any  # [rows, width]: of each slot's window
    own_keys: Any  # [rows, width, 2]

    @classmethod
    def of(cls, batch: Batch, keys: tf.Tensor | None) -> "Slots":
        keys = tf.zeros([tf.size(batch.lengths), 2], tf.uint32) if keys is None else keys
        window = tf.maximum(batch.segments - 1, 0)
        own = (tf.gather(each, window) for each in (batch.lengths, keys))
        return cls(batch.offsets, batch.lengths, keys, batch.segments, batch.positions, *own)


def by_column(grid: tf.Tensor) -> tf.Tensor:  # [rows, width, ...] -> [slots, ...]
    return tf.reshape(tf.transpose(grid, [1, 0, *range(2, grid.shape.rank)]), [-1, *grid.shape[2:]])


def packed_attention(
    x: tf.Tensor, projections: Sequence[Pair], slots: Slots, heads: int, site: DropoutSite | None, kernels: Kernels
) -> Pair:
    """Attends within rows of a fixed width, under a block-diagonal mask. It keeps one tensor of scores."""
    (rows, width), hidden = slots.segments.shape, x.shape[-1]
    # A dropped weight is stored negative, and too small to count in a product, so one tensor holds the weights with
    # and without dropout. fp16 lacks the range for that.
    vanishing = 1.0 if kernels.dtype == tf.float16 else 2.0**-64

    def kept(signed: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(signed) if site and vanishing == 1 else signed

    def by_head(x: tf.Tensor) -> tf.Tensor:  # [slots, hidden] -> [rows * heads, width, depth]
        return tf.transpose(tf.reshape(x, [width, rows * heads, hidden // heads]), [1, 0, 2])

    def by_slot(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(x, [1, 0, 2]), [width * rows, hidden])

    def per_head(x: tf.Tensor) -> tf.Tensor:
        return wide(tf.reshape(x, [width, rows * heads, hidden // heads]))

    @custom_gradient
    def attend(x: tf.Tensor, *weights: tf.Tensor) -> tuple[Pair, Callable[..., Any]]:
        # Left to itself, XLA would make one product of the three, and then copy each part out.
        inputs = [kernels.behind_barrier(x, kernel) for kernel in weights[:3]]
        query, key, value = (kernels.matmul(*each) for each in inputs)
        query, value = query + kernels.narrowed(weights[3]), value + kernels.narrowed(weights[4])
        query, key, value = map(by_head, (query, key, value))
        segments = tf.repeat(slots.segments, heads, 0)
        scores = wide(kernels.matmul(query, key, transpose_b=True))
        scores = tf.where(segments[:, :, None] == segments[:, None], scores, MASKED)
        if site:
            # The hash keeps XLA from making one kernel of the softmax. Dividing the result instead saves a pass.
            powers = tf.exp(scores - kernels.behind_barrier(tf.reduce_max(scores, -1, keepdims=True))[0])
            signed = kernels.stored(powers * tf.where(_packed_mask(site, slots, heads) > 0, 1.0, -vanishing))
            divisors = tf.transpose(tf.reduce_sum(powers, -1, keepdims=True), [1, 0, 2]) * (1 - site.rate)
        else:
            signed = kernels.stored(tf.nn.softmax(scores))

        attended = by_slot(kernels.matmul(kept(signed), value))
        attended = kernels.stored(tf.reshape(per_head(attended) / divisors, x.shape) if site else attended)

        def gradient(d_attended: tf.Tensor, dx: tf.Tensor) -> tuple[tf.Tensor, ...]:
            d_out, factors = per_head(d_attended) / divisors if site else per_head(d_attended), wide(signed)
            powers = factors * tf.where(factors > 0, 1 - site.rate, (site.rate - 1) / vanishing) if site else factors
            # The softmax's row sums are cheaper over the depth than over the keys.
            row_sums = tf.transpose(tf.reduce_sum(d_out * per_head(attended), -1, keepdims=True), [1, 0, 2])
            d_out = by_head(kernels.stored(d_out))
            d_scores = wide(kernels.matmul(d_out, value, transpose_b=True)) * kept(factors) - powers * row_sums
            d_parts = [
                by_slot(kernels.matmul(d_scores, key)),
                by_slot(kernels.matmul(d_scores, query, transpose_a=True)),
                by_slot(kernels.matmul(kept(signed), d_out, transpose_a=True)),
            ]
            for (_, kernel), d in zip(inputs, d_parts, strict=True):
                dx = kernels.stored(kernels.matmul(d, kernel, transpose_b=True) + dx)  # cuBLAS does the addition too.
            d_kernels = (kernels.matmul(x, d, transpose_a=True) for (x, _), d in zip(inputs, d_parts, strict=True))
            return dx, *d_kernels, *kernels.column_sums(wide(d_parts[0]), wide(d_parts[2]))

        return (attended, x), gradient

    # The keys' bias adds the same to all of a query's scores, which changes no weight.
    return attend(x, *(kernel for kernel, _ in projections), projections[0][1], projections[2][1])


def _packed_mask(site: DropoutSite, slots: Slots, heads: int) -> tf.Tensor:  # [rows * heads, width, width]
    positions, lengths = unsigned(slots.positions)[:, None], unsigned(slots.own_lengths)[:, None]
    starts = (unsigned(tf.range(heads))[:, None] * lengths + positions) * lengths  # [rows, heads, width]
    mask = site.mask(slots.own_keys[:, None, :, None], starts[..., None] + positions[:, :, None])
    return tf.reshape(mask, [-1, *mask.shape[2:]])


def portable_attention(
    x: tf.Tensor, projections: Sequence[Pair], slots: Slots, heads: int, site: DropoutSite | None, kernels: Kernels
) -> Pair:
    """For an export: one window in each row, at any shape, with no dropout."""
    hidden = x.shape[-1]
    shape = [-1, tf.shape(slots.segments)[0], heads, hidden // heads]  # [width, rows, heads, depth]
    query, key, value = (tf.reshape(kernels.dense(x, each), shape) for each in projections)
    scores = tf.matmul(tf.transpose(query, [1, 2, 0, 3]), tf.transpose(key, [1, 2, 3, 0]))
    weights = tf.nn.softmax(scores + MASKED * wide(1 - slots.segments)[:, None, None])
    attended = tf.matmul(weights, tf.transpose(value, [1, 2, 0, 3]))
    return tf.reshape(tf.transpose(attended, [2, 0, 1, 3]), [-1, hidden]), x


def flat_attention(
    x: tf.Tensor, projections: Sequence[Pair], slots: Slots, heads: int, site: DropoutSite | None, kernels: Kernels
) -> Pair:
    """Attends one window at a time, so nothing is masked.

    A loop each way keeps the graph the same size at any batch size. The products are too small to gain from a narrow
    type, and stay float32.
    """
    hidden = x.shape[-1]
    depth = hidden // heads

    def by_head(x: tf.Tensor, window: tf.Tensor) -> tf.Tensor:  # [slots, n * depth] -> [n, length, depth]
        rows = tf.slice(x, [slots.offsets[window], 0], [slots.lengths[window], -1])
        return tf.transpose(tf.reshape(rows, [-1, x.shape[-1] // depth, depth]), [1, 0, 2])

    def by_token(x: tf.Tensor, width: int) -> tf.Tensor:  # [n, length, depth] -> [length, n * depth]
        return tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, width])

    @custom_gradient
    def attend(qkv: tf.Tensor) -> WithGradient:
        def forward(window: tf.Tensor) -> list[tf.Tensor]:
            query, key, value = tf.split(own := by_head(qkv, window), 3)
            weights = kept = tf.nn.softmax(tf.matmul(query, key, transpose_b=True))
            if site:
                mask = site.rows(slots.keys[window][None], tf.zeros([1], tf.int32), tf.size(weights))
                kept = tf.reshape(mask, tf.shape(weights)) * weights
            return [by_token(tf.matmul(kept, value), hidden), own, weights, kept]

        pieces, *saved = _each_window(forward, slots, results=4)
        attended = tf.reshape(pieces.concat(), [-1, hidden])

        def gradient(d_attended: tf.Tensor) -> tf.Tensor:
            d_attended = tf.ensure_shape(d_attended, [None, hidden])
            all_row_sums = tf.transpose(tf.reduce_sum(tf.reshape(d_attended * attended, [-1, heads, depth]), -1))

            def backward(window: tf.Tensor) -> list[tf.Tensor]:
                own, weights, kept = (each.read(window) for each in saved)
                (query, key, value), d_out = tf.split(own, 3), by_head(d_attended, window)
                row_sums = tf.slice(all_row_sums, [0, slots.offsets[window]], [-1, slots.lengths[window]])[..., None]
                d_scores = tf.matmul(d_out, value, transpose_b=True) * kept - weights * row_sums
                d_query, d_key = tf.matmul(d_scores, key), tf.matmul(d_scores, query, transpose_a=True)
                d_value = tf.matmul(kept, d_out, transpose_a=True)
                return [by_token(tf.concat([d_query, d_key, d_value], 0), 3 * hidden)]

            (d_pieces,) = _each_window(backward, slots, results=1)
            return tf.reshape(d_pieces.concat(), [-1, 3 * hidden])

        return attended, gradient

    kernel, bias = (tf.concat(side_by_side, -1) for side_by_side in zip(*projections, strict=True))
    return attend(kernels.dense(x, (kernel, bias))), x


def _each_window(body: Callable[[tf.Tensor], list[tf.Tensor]], slots: Slots, results: int) -> list[tf.TensorArray]:
    count = tf.size(slots.lengths)

    def step(window: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        return window + 1, [array.write(window, value) for array, value in zip(arrays, body(window), strict=True)]

    empty = [tf.TensorArray(tf.float32, count, infer_shape=False, clear_after_read=False) for _ in range(results)]
    return tf.while_loop(lambda window, _: window < count, step, (0, empty), parallel_iterations=4)[1]
