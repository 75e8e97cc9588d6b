"""Self-attention with no padding: the one part of the encoder that differs by device.

All forms take [slots, hidden], with the weights that make queries, keys and values of it, and return [slots, hidden].
Those weights are three pairs, or one with the three side by side. They or the pattern's rotation scale the scores.
All forms hand their input on too, for the residual, so that its gradient comes back through them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.dropout import DropoutSite, unsigned
from squad_job.model.kernels.gradients import custom_gradient
from squad_job.model.kernels.layers import Adapted, Kernels, Pair, WithGradient, wide
from squad_job.model.kernels.long_attention import attend_plainly, long_attention, mask_as_bias, seen_in_rows
from squad_job.model.kernels.positions import MASKED, Pattern, distance_gradients, rotated, with_distances
from squad_job.model.kernels.slots import Slots


def packed_attention(
    x: tf.Tensor,
    projections: Sequence[Pair],
    slots: Slots,
    pattern: Pattern,
    site: DropoutSite | None,
    kernels: Kernels,
) -> Pair:
    """Attends within rows of a fixed width, under a block-diagonal mask. It keeps one tensor of scores."""
    if kernels.long_windows:
        return long_attention(
            _projected(x, projections, pattern, kernels), slots, pattern, site, kernels, flat=False
        ), x
    (rows, width), hidden, heads = slots.segments.shape, x.shape[-1], pattern.heads
    matrices, biases, shares = (_in_three(each, kernels) for each in _taken_apart(x, projections, kernels))
    adapted = [n for n, share in enumerate(shares) if share is not None]
    # Without positions, the keys' bias adds the same to all of a query's scores, which changes no weight.
    biased = [
        n for n, bias in enumerate(biases) if bias is not None and (n != 1 or pattern.rotation or pattern.distances)
    ]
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

    def turned(parts: Sequence[tf.Tensor], *, backwards: bool = False) -> list[tf.Tensor]:
        if not pattern.rotation:
            return list(parts)
        rotation = (pattern.rotation.backwards() if backwards else pattern.rotation).of_one_part()
        return [*(kernels.stored(rotated(kernels, part, rotation)) for part in parts[:2]), parts[2]]

    @custom_gradient
    def attend(x: tf.Tensor, *weights: tf.Tensor) -> tuple[Pair, Callable[..., Any]]:
        # Left to itself, XLA would make one product of the three, and then copy each part out.
        inputs = [kernels.behind_barrier(x, kernel) for kernel in weights[:3]]
        parts = [kernels.matmul(*each) for each in inputs]
        for n, term in zip(biased + adapted, weights[3:], strict=False):
            parts[n] += kernels.narrowed(term)
        query, key, value = map(by_head, turned(parts))
        distances = dict(zip(pattern.distances, weights[3 + len(biased + adapted) :], strict=True))
        segments = tf.repeat(slots.segments, heads, 0)
        scores = wide(kernels.matmul(query, key, transpose_b=True))
        scores = with_distances(scores, query, key, distances, kernels.matmul)
        scores = tf.where(seen_in_rows(segments, pattern), scores, MASKED)
        if site:
            # The hash keeps XLA from making one kernel of the softmax. Dividing the result instead saves a pass.
            powers = tf.exp(scores - kernels.behind_barrier(tf.reduce_max(scores, -1, keepdims=True))[0])
            signed = kernels.stored(powers * tf.where(packed_mask(site, slots, heads) > 0, 1.0, -vanishing))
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
                kernels.matmul(d_scores, key),
                kernels.matmul(d_scores, query, transpose_a=True),
                kernels.matmul(kept(signed), d_out, transpose_a=True),
            ]
            d_tables = distance_gradients(kernels.narrowed(d_scores), [query, key], d_parts, distances, kernels.matmul)
            d_parts = turned(list(map(by_slot, d_parts)), backwards=True)
            for (_, kernel), d in zip(inputs, d_parts, strict=True):
                dx = kernels.stored(kernels.matmul(d, kernel, transpose_b=True) + dx)  # cuBLAS does the addition too.
            d_kernels = (kernels.matmul(x, d, transpose_a=True) for (x, _), d in zip(inputs, d_parts, strict=True))
            d_biases = kernels.column_sums(*(wide(d_parts[n]) for n in biased))
            return dx, *d_kernels, *d_biases, *(d_parts[n] for n in adapted), *d_tables

        return (attended, x), gradient

    tables = (
        kernels.rearranged(lambda each: tf.tile(each, [rows, 1, 1]), table) for table in pattern.distances.values()
    )
    return attend(x, *matrices, *(biases[n] for n in biased), *(shares[n] for n in adapted), *tables)


def _taken_apart(x: tf.Tensor, projections: Sequence[Pair], kernels: Kernels) -> list[Sequence[Any]]:
    """The plain kernels, the biases, and what each adapter adds to its product."""
    own, biases = zip(*projections, strict=True)
    shares = [kernels.adapters_share(x, each) if isinstance(each, Adapted) else None for each in own]
    return [[each.base if isinstance(each, Adapted) else each for each in own], biases, shares]


def _in_three(weights: Sequence[tf.Tensor | None], kernels: Kernels) -> Sequence[tf.Tensor | None]:
    if len(weights) == 3:
        return weights
    return (
        [None] * 3
        if weights[0] is None
        else kernels.rearranged(lambda all_three: tf.split(all_three, 3, -1), weights[0])
    )


def _projected(x: tf.Tensor, projections: Sequence[Pair], pattern: Pattern, kernels: Kernels) -> tf.Tensor:
    """Queries, keys and values side by side."""
    joined = partial(kernels.rearranged, lambda *parts: tf.concat(parts, -1))
    if len(projections) == 1:
        qkv = kernels.dense(x, projections[0])
    elif kernels.only_answers or any(isinstance(kernel, Adapted) for kernel, _ in projections):
        qkv = joined(*(kernels.dense(x, each) for each in projections))
    else:
        kernel, bias = (joined(*each) for each in zip(*projections, strict=True))
        qkv = kernels.dense(x, (kernel, bias))
    return rotated(kernels, qkv, pattern.rotation) if pattern.rotation else qkv


def packed_mask(site: DropoutSite, slots: Slots, heads: int) -> tf.Tensor:  # [rows * heads, width, width]
    positions, lengths = unsigned(slots.positions)[:, None], unsigned(slots.own_lengths)[:, None]
    starts = (unsigned(tf.range(heads))[:, None] * lengths + positions) * lengths  # [rows, heads, width]
    mask = site.mask(slots.own_keys[:, None, :, None], starts[..., None] + positions[:, :, None])
    return tf.reshape(mask, [-1, *mask.shape[2:]])


def portable_attention(
    x: tf.Tensor,
    projections: Sequence[Pair],
    slots: Slots,
    pattern: Pattern,
    site: DropoutSite | None,
    kernels: Kernels,
) -> Pair:
    """For an export: one window in each row, at any shape, with no dropout."""
    hidden, heads = x.shape[-1], pattern.heads
    shape = [-1, tf.shape(slots.segments)[0], heads, hidden // heads]  # [width, rows, heads, depth]
    if pattern.reach or pattern.rotation or pattern.distances:
        parts = tf.split(_projected(x, projections, pattern, kernels), 3, 1)
        query, key, value = (tf.transpose(tf.reshape(part, shape), [2, 1, 0, 3]) for part in parts)
        distances = {side: table[:, None] for side, table in pattern.distances.items()}
        bias = mask_as_bias(slots.segments, pattern)
        attended = attend_plainly(query, key, value, bias, pattern.reach, distances, tf.matmul)
        return tf.reshape(tf.transpose(attended, [2, 1, 0, 3]), [-1, hidden]), x
    query, key, value = (tf.reshape(kernels.dense(x, each), shape) for each in projections)
    scores = tf.matmul(tf.transpose(query, [1, 2, 0, 3]), tf.transpose(key, [1, 2, 3, 0]))
    weights = tf.nn.softmax(scores + MASKED * wide(1 - slots.segments)[:, None, None])
    attended = tf.matmul(weights, tf.transpose(value, [1, 2, 0, 3]))
    return tf.reshape(tf.transpose(attended, [2, 0, 1, 3]), [-1, hidden]), x


def flat_attention(
    x: tf.Tensor,
    projections: Sequence[Pair],
    slots: Slots,
    pattern: Pattern,
    site: DropoutSite | None,
    kernels: Kernels,
) -> Pair:
    """Attends one window at a time, so only what lies beyond a reach is masked.

    A loop each way keeps the graph the same size at any batch size. Its arithmetic has the type in which the
    queries arrive: the products are too small to repay a cast.
    """
    qkv = _projected(x, projections, pattern, kernels)
    if kernels.long_windows:
        return long_attention(qkv, slots, pattern, site, kernels, flat=True), x
    hidden, heads = x.shape[-1], pattern.heads
    depth = hidden // heads
    beyond_reach = None
    if pattern.reach:
        places = tf.range(tf.reduce_max(slots.lengths))
        beyond_reach = tf.cast(tf.where(pattern.sees(places, places), 0.0, MASKED), qkv.dtype)

    def by_head(x: tf.Tensor, window: tf.Tensor) -> tf.Tensor:  # [slots, n * depth] -> [n, length, depth]
        rows = tf.slice(x, [slots.offsets[window], 0], [slots.lengths[window], -1])
        return tf.transpose(tf.reshape(rows, [-1, x.shape[-1] // depth, depth]), [1, 0, 2])

    def by_token(x: tf.Tensor, width: int) -> tf.Tensor:  # [n, length, depth] -> [length, n * depth]
        return tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, width])

    @custom_gradient
    def attend(qkv: tf.Tensor, *tables: tf.Tensor) -> WithGradient:
        distances = dict(zip(pattern.distances, tables, strict=True))

        def forward(window: tf.Tensor) -> list[tf.Tensor]:
            query, key, value = tf.split(own := by_head(qkv, window), 3)
            scores = with_distances(tf.matmul(query, key, transpose_b=True), query, key, distances, tf.matmul)
            if beyond_reach is not None:
                scores += beyond_reach[: slots.lengths[window], : slots.lengths[window]]
            weights = kept = tf.nn.softmax(scores)
            if site:
                mask = site.rows(slots.keys[window][None], tf.zeros([1], tf.int32), tf.size(weights))
                kept = tf.reshape(tf.cast(mask, qkv.dtype), tf.shape(weights)) * weights
            return [by_token(tf.matmul(kept, value), hidden), own, weights, kept]

        pieces, *saved = in_turn(forward, tf.size(slots.lengths), [qkv.dtype] * 4)
        attended = tf.reshape(pieces.concat(), [-1, hidden])

        def gradient(d_attended: tf.Tensor) -> list[tf.Tensor]:
            d_attended = tf.ensure_shape(d_attended, [None, hidden])
            by_depth = (tf.reshape(each, [-1, heads, depth]) for each in (d_attended, attended))
            all_row_sums = tf.transpose(kernels.fused(row_products, *by_depth))

            def backward(window: tf.Tensor) -> list[tf.Tensor]:
                own, weights, kept = (tf.ensure_shape(each.read(window), [None] * 3) for each in saved)
                (query, key, value), d_out = tf.split(own, 3), by_head(d_attended, window)
                row_sums = tf.slice(all_row_sums, [0, slots.offsets[window]], [-1, slots.lengths[window]])[..., None]
                d_weights = tf.matmul(d_out, value, transpose_b=True)
                if site or not kernels.all_fused:
                    d_scores = d_weights * kept - weights * row_sums
                else:  # One pass fewer, and a narrow type rounds only what is left of the difference.
                    d_scores = (d_weights - row_sums) * weights
                d_parts = [tf.matmul(d_scores, key), tf.matmul(d_scores, query, transpose_a=True)]
                d_parts.append(tf.matmul(kept, d_out, transpose_a=True))
                d_tables = distance_gradients(d_scores, [query, key], d_parts, distances, tf.matmul)
                return [by_token(tf.concat(d_parts, 0), 3 * hidden), *d_tables]

            d_pieces, *d_tables = in_turn(backward, tf.size(slots.lengths), [qkv.dtype] * (1 + len(tables)))
            sums = (tf.reshape(tf.reduce_sum(each.stack(), 0), [heads, -1, depth]) for each in d_tables)
            return [tf.reshape(d_pieces.concat(), [-1, 3 * hidden]), *sums]

        return attended, gradient

    return attend(qkv, *pattern.distances.values()), x


def row_products(kernels: Kernels, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reduce_sum(wide(a) * wide(b), -1), a.dtype)


def in_turn(body: Callable[[tf.Tensor], list[tf.Tensor]], count: Any, results: list[tf.DType]) -> list[tf.TensorArray]:
    """Collects the results of `body` for each number below `count`."""

    def step(number: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        return number + 1, [array.write(number, value) for array, value in zip(arrays, body(number), strict=True)]

    empty = [tf.TensorArray(dtype, count, infer_shape=False, clear_after_read=False) for dtype in results]
    return tf.while_loop(lambda number, _: number < count, step, (0, empty), parallel_iterations=4)[1]


ATTENTION = {"flat": flat_attention, "packed": packed_attention, "portable": portable_attention}
