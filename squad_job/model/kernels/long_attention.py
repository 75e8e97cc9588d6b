"""Attention for long windows, in memory that grows with the window and not with its square, as far as that can be.

It takes one head at a time, and keeps no scores: the backward pass computes them again. A layer that has a reach
computes only the scores near the diagonal.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.dropout import DropoutSite
from squad_job.model.kernels.gradients import custom_gradient, gradients_of
from squad_job.model.kernels.layers import Kernels, WithGradient, wide
from squad_job.model.kernels.positions import MASKED, Distances, Pattern, Product, with_distances
from squad_job.model.kernels.slots import Slots, sizes


def long_attention(
    qkv: tf.Tensor, slots: Slots, pattern: Pattern, site: DropoutSite | None, kernels: Kernels, *, flat: bool
) -> tf.Tensor:
    """From [slots, 3 * hidden] to [slots, hidden]. A piece is one head of one `flat` window, or else of all rows."""
    heads, reach, (rows, width) = pattern.heads, pattern.reach, sizes(slots.segments)
    depth, rows = qkv.shape[-1] // (3 * heads), 1 if flat else rows
    by_window = flat and reach is None
    stretches = tf.size(slots.lengths) if by_window else 1
    matmul = tf.matmul if flat and qkv.dtype == tf.float32 else kernels.matmul
    bias = None if by_window else mask_as_bias(slots.segments, pattern)

    def stretch(x: tf.Tensor, piece: tf.Tensor, axis: int) -> tf.Tensor:
        first, length = slots.offsets[piece % stretches], slots.lengths[piece % stretches]
        return x[(*[slice(None)] * axis, slice(first, first + length))] if by_window else x

    def of_head(x: tf.Tensor, piece: tf.Tensor) -> tf.Tensor:
        return tf.slice(x, [piece // stretches, *[0] * (x.shape.rank - 1)], [1, *[-1] * (x.shape.rank - 1)])

    def attend(piece: tf.Tensor, own: tf.Tensor, *tables: tf.Tensor) -> tf.Tensor:  # [1, rows, length, 3 * depth]
        places = (stretch(each, piece, 1) for each in (slots.own_keys, slots.own_lengths, slots.positions))
        drop = _dropping(site, piece // stretches, *places, reach=reach) if site else None
        distances = {side: of_head(each, piece)[:, None] for side, each in zip(pattern.distances, tables, strict=True)}
        query, key, value = tf.split(own, 3, -1)
        return kernels.narrowed(attend_plainly(query, key, value, bias, reach, distances, matmul, drop))

    def joined(pieces: tf.TensorArray, size: int) -> tf.Tensor:
        return tf.reshape(pieces.concat(), [heads, rows, width, size])

    @custom_gradient
    def attend_to_all(by_head: tf.Tensor, *tables: tf.Tensor) -> WithGradient:
        def forward(piece: tf.Tensor) -> list[tf.Tensor]:
            return [attend(piece, stretch(of_head(by_head, piece), piece, 2), *tables)]

        def gradient(d_attended: tf.Tensor) -> list[tf.Tensor]:
            def backward(piece: tf.Tensor) -> list[tf.Tensor]:
                own, d_out = (stretch(of_head(each, piece), piece, 2) for each in (by_head, d_attended))
                return gradients_of(lambda *inputs: attend(piece, *inputs), [own, *tables], d_out)

            d_pieces, d_tables = _each_piece(backward, heads * stretches, by_head.dtype, summed_like=tables)
            return [joined(d_pieces, 3 * depth), *d_tables]

        return joined(_each_piece(forward, heads * stretches, by_head.dtype)[0], depth), gradient

    by_head = kernels.rearranged(lambda qkv: to_heads(qkv, heads, rows, width), kernels.narrowed(qkv))
    return kernels.rearranged(to_slots, attend_to_all(by_head, *pattern.distances.values()))


def to_heads(qkv: tf.Tensor, heads: int, rows: Any, width: Any) -> tf.Tensor:  # [heads, rows, width, 3 * depth]
    depth = qkv.shape[-1] // (3 * heads)
    by_head = tf.transpose(tf.reshape(qkv, [width, rows, 3, heads, depth]), [3, 1, 0, 2, 4])
    return tf.reshape(by_head, [heads, rows, width, 3 * depth])


def to_slots(attended: tf.Tensor) -> tf.Tensor:  # [heads, rows, width, depth] -> [slots, heads * depth]
    return tf.reshape(tf.transpose(attended, [2, 1, 0, 3]), [-1, attended.shape[0] * attended.shape[-1]])


def _each_piece(
    body: Callable[[tf.Tensor], list[tf.Tensor]], count: Any, dtype: tf.DType, summed_like: Sequence[tf.Tensor] = ()
) -> tuple[tf.TensorArray, list[tf.Tensor]]:
    """Collects the rows of each piece's first result, and adds up its others."""

    def step(piece: tf.Tensor, collected: tf.TensorArray, sums: list[tf.Tensor]) -> tuple[Any, ...]:
        first, *others = body(piece)
        sums = [total + tf.ensure_shape(other, total.shape) for total, other in zip(sums, others, strict=True)]
        return piece + 1, collected.write(piece, tf.reshape(first, [-1, first.shape[-1]])), sums

    start = (tf.constant(0), tf.TensorArray(dtype, count, infer_shape=False), list(map(tf.zeros_like, summed_like)))
    return tf.while_loop(lambda piece, *_: piece < count, step, start, parallel_iterations=1)[1:]


def attend_plainly(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    bias: tf.Tensor | None,
    reach: int | None,
    distances: Distances,
    matmul: Product,
    drop: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> tf.Tensor:
    """Over [heads, rows, width, depth]. With a reach, each block of queries meets only three blocks of keys."""
    heads, rows, width, depth = sizes(query)
    if reach is not None:
        assert not distances, "Blocks have no terms for distances."
        query, key, value = _in_blocks(query, reach, 2), _around(key, reach, 2), _around(value, reach, 2)
    scores = with_distances(wide(matmul(query, key, transpose_b=True)), query, key, distances, matmul)
    weights = tf.nn.softmax(scores if bias is None else scores + bias)
    attended = matmul(drop(weights) if drop else weights, value)
    return attended if reach is None else tf.reshape(attended, [heads, rows, -1, depth])[:, :, :width]


def seen_in_rows(segments: tf.Tensor, pattern: Pattern) -> tf.Tensor:  # [rows, width, width]
    in_own_window, columns = segments[:, :, None] == segments[:, None], tf.range(sizes(segments)[1])
    return in_own_window & pattern.sees(columns, columns) if pattern.reach or pattern.causal else in_own_window


def mask_as_bias(segments: tf.Tensor, pattern: Pattern) -> tf.Tensor:
    """What `attend_plainly` adds to the scores, so that a token sees only what it may of its own window."""
    if (reach := pattern.reach) is None:
        return tf.where(seen_in_rows(segments, pattern), 0.0, MASKED)
    own, others = _in_blocks(segments + 1, reach, 1), _around(segments + 1, reach, 1)  # Beyond the row, they are 0.
    is_near = pattern.sees(tf.range(reach), tf.range(-reach, 2 * reach))
    return tf.where((own[..., None] == others[:, :, None]) & is_near, 0.0, MASKED)


def _in_blocks(x: tf.Tensor, size: int, axis: int, margin: int = 0) -> tf.Tensor:
    """Splits an axis into [blocks, size], with zeros to fill the last, and `margin` blocks of zeros at each end."""
    shape = sizes(x)
    blocks = (shape[axis] + size - 1) // size
    padding = [margin * size, (blocks + margin) * size - shape[axis]]
    padded = tf.pad(x, [padding if n == axis else [0, 0] for n in range(len(shape))])
    return tf.reshape(padded, [*shape[:axis], blocks + 2 * margin, size, *shape[axis + 1 :]])


def _around(x: tf.Tensor, size: int, axis: int) -> tf.Tensor:
    """Splits an axis into [blocks, 3 * size]: each block between its two neighbours."""
    blocks, before = _in_blocks(x, size, axis, margin=1), [slice(None)] * axis
    return tf.concat([blocks[(*before, part)] for part in (slice(-2), slice(1, -1), slice(2, None))], axis + 1)


def _dropping(
    site: DropoutSite, head: tf.Tensor, keys: tf.Tensor, lengths: tf.Tensor, positions: tf.Tensor, *, reach: int | None
) -> Callable[[tf.Tensor], tf.Tensor]:
    """A query's masks count on from where the first key of its scores would be, were it in the query's window."""
    columns = tf.range(sizes(positions)[1])
    starts = (head * lengths + positions) * lengths + positions - (columns % reach + reach if reach else columns)
    if reach:
        starts, keys = (
            _in_blocks(starts, reach, 1),
            tf.bitcast(_in_blocks(tf.bitcast(keys, tf.int32), reach, 1), tf.uint32),
        )

    def drop(weights: tf.Tensor) -> tf.Tensor:
        masks = site.rows(tf.reshape(keys, [-1, 2]), tf.reshape(starts, [-1]), sizes(weights)[-1])
        return weights * tf.reshape(masks, sizes(weights))

    return drop
