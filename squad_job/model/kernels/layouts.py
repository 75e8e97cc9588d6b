"""A batch as the kernels see it: a sequence of slots, each a token or padding, and the windows that they belong to."""

from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.prompts import JoinedBatch
from squad_job.data.shapes import LONG_WINDOW
from squad_job.data.windows import Batch
from squad_job.model.kernels.dropout import Dropout, Mask


class Rows(NamedTuple):
    """Windows packed into the rows of a grid, whose slots are ordered column by column.

    Then each head of each row is a strided matrix, which cuBLAS reads and writes where it lies, with no transpose.
    """

    segments: Any  # [rows, width]: equal within a window
    positions: Any  # [rows, width]
    lengths: Any  # [rows, width]: the length of each slot's window
    keys: Any  # [rows, width, 2]: the dropout key of each slot's window

    @classmethod
    def of(cls, batch: Batch | JoinedBatch, keys: tf.Tensor | None) -> "Rows":
        window = tf.maximum(batch.segments - 1, 0)
        lengths_and_keys = (tf.gather(each, window) for each in (batch.lengths, keys_or_zeros(keys, batch)))
        return cls(batch.segments, batch.positions, *lengths_and_keys)

    @property
    def longest(self) -> Any:
        """An upper bound on a window's length."""
        return sizes(self.segments)[1]

    @property
    def are_long(self) -> bool:
        """Whether the static width is so large that attention's scores must not be kept for the backward pass."""
        return (self.segments.shape[1] or 0) > LONG_WINDOW


class Flat(NamedTuple):
    """Windows end to end. A decoder's window may share a prefix with an earlier one, and may skip its last tokens."""

    query_counts: Any  # [windows]: its tokens after any shared prefix
    key_counts: Any  # [windows]: its tokens that are computed, the shared prefix included
    lengths: Any  # [windows]
    keys: Any  # [windows, 2]: the dropout keys
    key_tokens: Any = None  # [sum(key_counts)]: the token behind each key. None if no prefix is shared.

    @classmethod
    def of(cls, batch: Batch | JoinedBatch, keys: tf.Tensor | None) -> "Flat":
        return cls(batch.lengths, batch.lengths, batch.lengths, keys_or_zeros(keys, batch))

    @property
    def longest(self) -> Any:
        return tf.reduce_max(self.key_counts)


Windows = Rows | Flat  # the layouts that attention takes


class Slots(NamedTuple):
    """What an encoder's layer needs to know of a batch's slots, which are its tokens and its padding."""

    rows: Rows  # A `flat` or a fused batch has just one row.
    windows: Windows
    keys: Any  # [slots, 2]: the dropout key of each slot's window
    positions: Any  # [slots]

    @classmethod
    def of(cls, batch: Batch, keys: tf.Tensor | None, *, has_one_row: bool) -> "Slots":
        rows = Rows.of(batch, keys)
        windows = Flat.of(batch, keys) if has_one_row else rows
        return cls(rows, windows, by_column(rows.keys), by_column(rows.positions))

    def mask(self, dropout: Dropout, rate: float) -> Mask | None:
        """Returns the next dropout site's mask for a tensor of [slots, features], or None if it drops nothing."""
        site = dropout.next_site(rate)
        return Mask(site, self.keys, self.positions) if site else None


def keys_or_zeros(keys: tf.Tensor | None, batch: Batch | JoinedBatch) -> tf.Tensor:  # dropout keys, [windows, 2]
    return tf.zeros([tf.size(batch.lengths), 2], tf.uint32) if keys is None else keys


def by_column(grid: tf.Tensor) -> tf.Tensor:
    """Flattens [rows, width, ...] to [width * rows, ...]: every row's first token, then every row's second, and so on.

    Each entry, a token or padding, is a slot. In this order, cuBLAS reads each attention head with no transpose.
    """
    return tf.reshape(tf.transpose(grid, [1, 0, *range(2, grid.shape.rank)]), [-1, *grid.shape[2:]])


def by_row(x: tf.Tensor, batch: Batch) -> tf.Tensor:
    """Undoes `by_column`: reorders [width * rows, features] to match `batch.ids` flattened row by row."""
    return by_column(tf.reshape(x, [-1, tf.shape(batch.ids)[0], x.shape[-1]]))


def sizes(x: tf.Tensor) -> list[Any]:
    """Returns the shape, with Python ints for static axes, so that what is computed from them stays static."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]
