"""The tokens that a decoder computes for a batch, and how they meet in attention.

A token's state depends only on those before it. So where windows begin alike, as with a system prompt or a context
that several questions share, `flat` computes that beginning once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.prompts.batches import JoinedBatch
from squad_job.model.kernels.attention import attend_by_row, attend_by_window
from squad_job.model.kernels.dropout import DropoutSite
from squad_job.model.kernels.gradients import custom_gradient
from squad_job.model.kernels.layers import Kernels
from squad_job.model.kernels.positions import Pattern
from squad_job.model.kernels.slots import Slots, by_column

_TOKENS_STEP = 32  # XLA compiles its programs once for each number of tokens.


class PackedTokens(NamedTuple):
    """Every slot, column by column."""

    ids: Any  # [tokens]
    positions: Any  # [tokens]
    of_slot: Any  # [slots]: the token in each slot of the batch's flattened grid
    slots: Slots

    @classmethod
    def of(cls, batch: JoinedBatch, slots: Slots) -> "PackedTokens":
        rows, width = batch.ids.shape
        of_slot = tf.reshape(tf.range(width) * rows + tf.range(rows)[:, None], [-1])
        return cls(by_column(batch.ids), by_column(batch.positions), of_slot, slots)

    def attend(self, qkv: tf.Tensor, pattern: Pattern, site: DropoutSite | None, kernels: Kernels) -> tf.Tensor:
        return attend_by_row(qkv, self.slots, pattern, site, kernels)


class FlatTokens(NamedTuple):
    """The distinct tokens, and then at least one that is filler."""

    ids: Any
    positions: Any
    of_slot: Any
    slots: Slots
    first_slots: Any  # [tokens]: where each comes first
    firsts: Any  # [slots]: as `of_slot`, but filler wherever a token comes again

    @classmethod
    def of(cls, batch: JoinedBatch, slots: Slots, needed: tf.Tensor, *, share: bool) -> "FlatTokens":
        """Only each window's first `needed` tokens are computed."""
        (ids,), (positions,), windows = (tf.unstack(each, 1) for each in (batch.ids, batch.positions, batch.segments))
        windows, numbers = windows[0] - 1, tf.range(tf.size(ids))
        sources = numbers
        if share:
            is_shared = tf.gather(_common_lengths(ids, batch.offsets, needed), windows) > positions[:, None]
            earliest = tf.reduce_min(tf.where(is_shared, batch.offsets, tf.size(ids)), 1)
            sources = tf.minimum(earliest + positions, numbers)
        is_needed = positions < tf.gather(needed, windows)
        is_first = is_needed & (sources == numbers)
        first_slots = tf.cast(tf.where(is_first)[:, 0], tf.int32)
        filler = tf.size(first_slots)
        first_slots = tf.pad(first_slots, [[0, _TOKENS_STEP - filler % _TOKENS_STEP]])
        tokens = tf.cumsum(tf.cast(is_first, tf.int32), exclusive=True)
        of_slot, firsts = tf.where(is_needed, tf.gather(tokens, sources), filler), tf.where(is_first, tokens, filler)
        return cls(tf.gather(ids, first_slots), tf.gather(positions, first_slots), of_slot, slots, first_slots, firsts)

    def attend(self, qkv: tf.Tensor, pattern: Pattern, site: DropoutSite | None, kernels: Kernels) -> tf.Tensor:
        """Each window attends over a whole copy of its own."""
        count = tf.size(self.ids)
        qkv = _gathered(qkv, self.of_slot, lambda d: tf.math.unsorted_segment_sum(d, self.of_slot, count))
        attended = attend_by_window(qkv, self.slots, pattern, site, kernels)
        return _gathered(attended, self.first_slots, lambda d: tf.gather(d, self.firsts))  # Filler's gradient is 0.


Tokens = FlatTokens | PackedTokens


def by_window(offsets: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each window's slots in a row of its own, and whether each is within its length."""
    positions = tf.range(tf.reduce_max(lengths))
    is_real = positions < lengths[:, None]
    return offsets[:, None] + tf.where(is_real, positions, 0), is_real


def _common_lengths(ids: tf.Tensor, offsets: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """[windows, windows]: for how many tokens each two begin alike."""
    slots, is_real = by_window(offsets, lengths)
    grid = tf.gather(ids, slots)
    are_alike = (grid[:, None] == grid) & is_real[:, None] & is_real
    return tf.reduce_sum(tf.math.cumprod(tf.cast(are_alike, tf.int32), 2), 2)


def _gathered(x: tf.Tensor, rows: tf.Tensor, gradient: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """TensorFlow's own gradient would be sparse."""
    return custom_gradient(lambda x: (tf.gather(x, rows), gradient))(x)
