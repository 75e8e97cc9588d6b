"""A batch as the blocks see it: token slots one after another, and the windows that they belong to."""

from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.data.prompts.batches import JoinedBatch
from squad_job.data.shapes import LONG_WINDOW
from squad_job.model.kernels.dropout import Dropout, Mask


class Rows(NamedTuple):
    """Windows in the rows of a grid, whose slots are taken column by column.

    Then each head of each row is a strided matrix, which cuBLAS reads and writes where it lies, with no transpose.
    """

    segments: Any  # [rows, width]: alike within a window
    positions: Any  # [rows, width]
    lengths: Any  # [rows, width]: of each slot's window
    keys: Any  # [rows, width, 2]: of each slot's window, for dropout

    @classmethod
    def of(cls, batch: Batch | JoinedBatch, keys: tf.Tensor | None) -> "Rows":
        window = tf.maximum(batch.segments - 1, 0)
        own = (tf.gather(each, window) for each in (batch.lengths, keys_or_zeros(keys, batch)))
        return cls(batch.segments, batch.positions, *own)

    @property
    def longest(self) -> Any:
        """No window is longer than this."""
        return sizes(self.segments)[1]

    @property
    def are_long(self) -> bool:
        """Whether they are known to have too many scores to keep."""
        return (self.segments.shape[1] or 0) > LONG_WINDOW


class Flat(NamedTuple):
    """Windows end to end. A decoder's window may begin with tokens that an earlier one has, and need not its last."""

    own: Any  # [windows]: how many tokens it adds. They are the last of those that it reads.
    read: Any  # [windows]: how many of its tokens are computed
    lengths: Any  # [windows]
    keys: Any  # [windows, 2], for dropout
    tokens: Any = None  # the numbers of the tokens that the windows read, in turn. None if they share none.

    @classmethod
    def of(cls, batch: Batch | JoinedBatch, keys: tf.Tensor | None) -> "Flat":
        return cls(batch.lengths, batch.lengths, batch.lengths, keys_or_zeros(keys, batch))

    @property
    def longest(self) -> Any:
        return tf.reduce_max(self.read)


class Slots(NamedTuple):
    """What an encoder's layer needs to know of a batch."""

    rows: Rows  # A `flat` or a fused batch has one.
    windows: Rows | Flat  # as attention takes them
    keys: Any  # [slots, 2]: of each slot's window
    positions: Any  # [slots]

    @classmethod
    def of(cls, batch: Batch, keys: tf.Tensor | None, *, has_one_row: bool) -> "Slots":
        rows = Rows.of(batch, keys)
        windows = Flat.of(batch, keys) if has_one_row else rows
        return cls(rows, windows, by_column(rows.keys), by_column(rows.positions))

    def mask(self, dropout: Dropout, rate: float) -> Mask | None:
        """Takes the next site, for a tensor of [slots, features]."""
        site = dropout.next_site(rate)
        return Mask(site, self.keys, self.positions) if site else None


def keys_or_zeros(keys: tf.Tensor | None, batch: Batch | JoinedBatch) -> tf.Tensor:
    return tf.zeros([tf.size(batch.lengths), 2], tf.uint32) if keys is None else keys


def by_column(grid: tf.Tensor) -> tf.Tensor:  # [rows, width, ...] -> [slots, ...]
    return tf.reshape(tf.transpose(grid, [1, 0, *range(2, grid.shape.rank)]), [-1, *grid.shape[2:]])


def by_row(x: tf.Tensor, batch: Batch) -> tf.Tensor:
    """Puts [slots, features] back in the order of `batch.ids` flattened."""
    return by_column(tf.reshape(x, [-1, tf.shape(batch.ids)[0], x.shape[-1]]))


def sizes(x: tf.Tensor) -> list[Any]:
    """Numbers where the shape is static, so that it stays so."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]
