"""A batch as the encoder sees it: token slots, one after another."""

from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.data.prompts.batches import JoinedBatch
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.layers import Mask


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
    def of(cls, batch: Batch | JoinedBatch, keys: tf.Tensor | None) -> "Slots":
        keys = tf.zeros([tf.size(batch.lengths), 2], tf.uint32) if keys is None else keys
        window = tf.maximum(batch.segments - 1, 0)
        own = (tf.gather(each, window) for each in (batch.lengths, keys))
        return cls(batch.offsets, batch.lengths, keys, batch.segments, batch.positions, *own)

    def with_filler(self, count: tf.Tensor) -> "Slots":
        """For a `flat` batch: one more window, of `count` slots, at the end of its row."""
        added = ([tf.size(self.segments)], [count], tf.zeros([1, 2], tf.uint32))
        per_window = (tf.concat(pair, 0) for pair in zip(self[:3], added, strict=True))
        return Slots(*per_window, *(lengthened(grid, count) for grid in self[3:]))

    def mask(self, dropout: Dropout, rate: float, features: int) -> Mask:
        """Takes the next site, for a tensor of [slots, features]."""
        if not (site := dropout.next_site(rate)):
            return None
        starts = by_column(self.positions) * features
        return lambda keys: site.rows(keys, starts, features), by_column(self.own_keys)


def lengthened(grid: tf.Tensor, count: tf.Tensor) -> tf.Tensor:  # [rows, width, ...] -> [rows, width + count, ...]
    return tf.concat([grid, tf.zeros([tf.shape(grid)[0], count, *grid.shape[2:]], grid.dtype)], 1)


def by_column(grid: tf.Tensor) -> tf.Tensor:  # [rows, width, ...] -> [slots, ...]
    return tf.reshape(tf.transpose(grid, [1, 0, *range(2, grid.shape.rank)]), [-1, *grid.shape[2:]])


def by_row(x: tf.Tensor, batch: Batch) -> tf.Tensor:
    """Puts [slots, features] back in the order of `batch.ids` flattened."""
    return by_column(tf.reshape(x, [-1, tf.shape(batch.ids)[0], x.shape[-1]]))


def sizes(x: tf.Tensor) -> list[Any]:
    """Numbers where the shape is static, so that it stays so."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]
