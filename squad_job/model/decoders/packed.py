"""The `packed` layout of a decoder's batch, and its attention."""

from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.prompts.batches import JoinedBatch
from squad_job.model.kernels.attention import packed_mask
from squad_job.model.kernels.dropout import DropoutSite
from squad_job.model.kernels.layers import Kernels
from squad_job.model.kernels.long_attention import attend_plainly, long_attention, seen_in_rows, to_heads, to_slots
from squad_job.model.kernels.positions import MASKED, Pattern
from squad_job.model.kernels.slots import Slots, by_column


class PackedTokens(NamedTuple):
    """Every slot, column by column."""

    ids: Any  # [tokens]
    positions: Any  # [tokens]
    of_slot: Any  # [slots]: the token in each slot of the batch's flattened grid
    slots: Slots

    @classmethod
    def of(cls, batch: JoinedBatch, keys: tf.Tensor | None) -> "PackedTokens":
        rows, width = batch.ids.shape
        of_slot = tf.reshape(tf.range(width) * rows + tf.range(rows)[:, None], [-1])
        return cls(by_column(batch.ids), by_column(batch.positions), of_slot, Slots.of(batch, keys))

    def attend(self, parts: list[tf.Tensor], pattern: Pattern, site: DropoutSite | None, kernels: Kernels) -> tf.Tensor:
        """From queries, keys and values. It keeps no scores for the backward pass."""
        slots, heads, (rows, width) = self.slots, pattern.heads, self.slots.segments.shape
        depth = parts[0].shape[-1] // heads

        def side_by_side(*parts: tf.Tensor) -> tf.Tensor:
            """With a copy of its keys and values for each head."""
            copies = (tf.tile(tf.reshape(x, [-1, 1, depth]), [1, heads * depth // x.shape[-1], 1]) for x in parts)
            return tf.concat([tf.reshape(each, [-1, heads * depth]) for each in copies], 1)

        def drop(weights: tf.Tensor) -> tf.Tensor:
            if not site:
                return weights
            mask = tf.reshape(packed_mask(site, slots, heads), [rows, heads, width, width])
            return weights * tf.transpose(mask, [1, 0, 2, 3])

        def attend(*parts: tf.Tensor) -> tf.Tensor:
            query, key, value = tf.split(to_heads(side_by_side(*parts), heads, rows, width), 3, -1)
            bias = tf.where(seen_in_rows(slots.segments, pattern), 0.0, MASKED)
            return to_slots(attend_plainly(query, key, value, bias, None, {}, kernels.matmul, drop))

        if kernels.long_windows:
            return long_attention(kernels.rearranged(side_by_side, *parts), slots, pattern, site, kernels, flat=False)
        return kernels.recomputed(attend, *parts)
