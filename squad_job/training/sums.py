"""All that passes and ranks add up, as one vector: a few figures, then each weight's gradient, made dense."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from squad_job.model.kernels import Kernels

_ALIGNMENT = 16  # TensorFlow splits a vector without copying it where each piece begins at such a multiple.
_ONE_HOT_ROWS = 1024
_BLOCK = 128


class SumsVector:
    def __init__(self, figures: int, variables: Sequence[tf.Variable]) -> None:
        shapes = [tf.TensorShape([figures]), *(variable.shape for variable in variables)]
        self._order = sorted(range(len(shapes)), key=lambda number: shapes[number].rank > 1)  # vectors first
        self._shapes = [shapes[number] for number in self._order]
        self._sizes = [-(-shape.num_elements() // _ALIGNMENT) * _ALIGNMENT for shape in self._shapes]
        self.spec = tf.TensorSpec([sum(self._sizes)])
        self.figures_size = self._sizes[0]

    def joined(self, tensors: Sequence[tf.Tensor], kernels: Kernels) -> tf.Tensor:
        """The vectors are joined first. XLA would join more than 128 pieces in two stages, and copy all twice."""
        pieces = []
        for number, shape, size in zip(self._order, self._shapes, self._sizes, strict=True):
            piece, spare = tf.reshape(tensors[number], [shape.num_elements()]), size - shape.num_elements()
            pieces.append(tf.pad(piece, [[0, spare]]) if spare else piece)
        vectors = sum(shape.rank <= 1 for shape in self._shapes)
        return tf.concat([*kernels.apart(tf.concat(pieces[:vectors], 0)), *pieces[vectors:]], 0)

    def pieces(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """Outside XLA, these are views."""
        return tf.split(vector, self._sizes)

    def pieces_of(self, names: Sequence[str]) -> list[tuple[str, int]]:
        """Given a name for each tensor that is joined, each piece's name and size."""
        return [(names[number], size) for number, size in zip(self._order, self._sizes, strict=True)]

    def shaped(self, pieces: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The tensors that were joined."""
        tensors = {
            number: tf.reshape(piece[: shape.num_elements()] if size > shape.num_elements() else piece, shape)
            for number, piece, shape, size in zip(self._order, pieces, self._shapes, self._sizes, strict=True)
        }
        return [tensors[number] for number in range(len(tensors))]


def dense_sum(parts: Sequence[Any], variable: tf.Variable, *, compiled: bool) -> tf.Tensor:
    """Of a weight's gradients from several lanes.

    An embedding's comes as (rows, indices), with repeats that clipping, decay and Horovod all mishandle.
    """
    if not isinstance(parts[0], tuple):
        return tf.add_n(parts) if len(parts) > 1 else parts[0]
    rows, indices = (tf.concat(pieces, 0) for pieces in zip(*parts, strict=True))
    if not compiled:
        return tf.math.unsorted_segment_sum(rows, indices, variable.shape[0])
    return sum_by_index(tf.reshape(rows, [-1, variable.shape[1:].num_elements()]), indices, variable.shape[0])


def sum_by_index(rows: tf.Tensor, indices: tf.Tensor, count: int) -> tf.Tensor:
    """`unsorted_segment_sum` by matrix products. XLA's scatter either adds in any order, or one row at a time."""
    if count <= _ONE_HOT_ROWS:
        return tf.matmul(tf.one_hot(indices, count, axis=0), rows)
    size = tf.size(indices)
    order = tf.pad(tf.argsort(indices, stable=True), [[0, -size % _BLOCK]])
    ids = tf.reshape(tf.where(tf.range(tf.size(order)) < size, tf.gather(indices, order), count), [-1, _BLOCK])
    blocks = tf.reshape(tf.gather(rows, order), [-1, _BLOCK, rows.shape[-1]])
    in_block = tf.matmul(tf.cast(ids[:, :, None] == ids[:, None], rows.dtype), blocks)
    # An id that runs on into later blocks is the first in each of them.
    later = tf.range(tf.shape(ids)[0])[:, None, None] < tf.range(tf.shape(ids)[0])
    runs_on = tf.cast(later & (ids[:, :, None] == ids[:, 0]), rows.dtype)
    totals = tf.reshape(in_block, [-1, rows.shape[-1]]) + tf.matmul(
        tf.reshape(runs_on, [tf.size(ids), -1]), in_block[:, 0]
    )
    # Each id's first place, by a search of the blocks and then of one block.
    wanted = tf.range(count)
    block = tf.minimum(tf.reduce_sum(tf.cast(ids[:, -1] < wanted[:, None], tf.int32), 1), tf.shape(ids)[0] - 1)
    column = tf.reduce_sum(tf.cast(tf.gather(ids, block)[:, :-1] < wanted[:, None], tf.int32), 1)
    first = block * _BLOCK + column
    return tf.where((tf.gather(tf.reshape(ids, [-1]), first) == wanted)[:, None], tf.gather(totals, first), 0.0)
