"""Chooses which tokens of a decoder's batch are computed."""

from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.prompts.batches import JoinedBatch
from squad_job.model.kernels.layouts import Flat, Rows, by_column, keys_or_zeros


class Tokens(NamedTuple):
    ids: Any  # [tokens]
    positions: Any  # [tokens]
    slot_tokens: Any  # [slots]: the index of the token in each slot of the flattened grid, arbitrary if not computed
    windows: Rows | Flat

    @classmethod
    def packed(cls, batch: JoinedBatch, keys: tf.Tensor | None, *, has_one_row: bool) -> "Tokens":
        """Takes every slot, column by column."""
        rows, width = batch.ids.shape
        slot_tokens = tf.reshape(tf.range(width) * rows + tf.range(rows)[:, None], [-1])
        windows = Flat.of(batch, keys) if has_one_row else Rows.of(batch, keys)
        return cls(by_column(batch.ids), by_column(batch.positions), slot_tokens, windows)

    @classmethod
    def flat(cls, batch: JoinedBatch, needed: tf.Tensor, keys: tf.Tensor | None) -> "Tokens":
        """Takes the distinct tokens among each window's first `needed`. With dropout `keys`, windows share none.

        A token's state depends only on those before it. So a prefix that windows share, such as a system prompt or the
        context of several questions, is computed once.
        """
        windows, columns = tf.range(tf.size(needed))[:, None], tf.range(tf.reduce_max(batch.lengths))
        is_real = columns < needed[:, None]
        ids = tf.gather(batch.ids[0], batch.offsets[:, None] + tf.where(is_real, columns, 0))
        are_alike = ids[:, None] == ids if keys is None else windows[:, None] == windows
        begin_alike = tf.math.cumprod(tf.cast(are_alike & is_real & is_real[:, None], tf.int32), 2) > 0
        owners = tf.reduce_min(tf.where(begin_alike, windows, tf.size(needed)), 1)  # the first to have each token
        is_own = tf.cast(owners == windows, tf.int32)

        places = tf.cast(tf.where(is_own), tf.int32)
        numbers = tf.cumsum(tf.reshape(is_own, [-1]), exclusive=True)
        tokens = tf.gather(numbers, tf.where(is_real, owners * tf.size(columns) + columns, 0))
        slot_tokens = tf.gather_nd(tokens, tf.stack([batch.segments[0] - 1, batch.positions[0]], 1))
        key_tokens = tf.boolean_mask(tokens, is_real)
        flat = Flat(tf.reduce_sum(is_own, 1), needed, batch.lengths, keys_or_zeros(keys, batch), key_tokens)
        return cls(tf.gather_nd(ids, places), places[:, 1], slot_tokens, flat)
