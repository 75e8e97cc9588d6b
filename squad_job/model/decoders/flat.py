"""The `flat` layout of a decoder's batch.

A token's state depends only on those before it. So where windows begin alike, as with a system prompt or a context
that several questions share, that beginning is computed once.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.prompts.batches import JoinedBatch
from squad_job.model.decoders.block_attention import STEP, Blocks, attend_by_block, rounded_up
from squad_job.model.kernels.dropout import DropoutSite
from squad_job.model.kernels.layers import Kernels
from squad_job.model.kernels.positions import Pattern


class FlatTokens(NamedTuple):
    """The distinct tokens, and then at least one that is filler. Nothing depends on filler, so its gradient is 0."""

    ids: Any  # [tokens]
    positions: Any  # [tokens]
    of_slot: Any  # [slots]: the token in each slot of the batch
    blocks: Blocks

    @classmethod
    def of(cls, batch: JoinedBatch, needed: tf.Tensor, keys: tf.Tensor | None, config: Any) -> "FlatTokens":
        """Only each window's first `needed` tokens are computed. With keys for dropout, none is shared."""
        windows, columns = tf.range(tf.size(needed))[:, None], tf.range(rounded_up(tf.reduce_max(batch.lengths)))
        is_real = columns < needed[:, None]
        ids = tf.gather(batch.ids[0], batch.offsets[:, None] + tf.where(is_real, columns, 0))
        are_alike = ids[:, None] == ids if keys is None else windows[:, None] == windows
        begin_alike = tf.math.cumprod(tf.cast(are_alike & is_real & is_real[:, None], tf.int32), 2) > 0
        owners = tf.reduce_min(tf.where(begin_alike, windows, tf.size(needed)), 1)  # the first to have each token
        is_own = owners == windows

        places = tf.cast(tf.where(is_own), tf.int32)
        filler = tf.shape(places)[0]
        places = tf.pad(places, [[0, STEP - filler % STEP], [0, 0]])
        numbers = tf.cumsum(tf.reshape(tf.cast(is_own, tf.int32), [-1]), exclusive=True)
        tokens = tf.where(
            is_real, tf.gather(numbers, tf.where(is_real, owners, 0) * tf.size(columns) + columns), filler
        )
        of_slot = tf.gather_nd(tokens, tf.stack([batch.segments[0] - 1, batch.positions[0]], 1))
        blocks = Blocks.of(tokens, is_own, filler, places, config)._replace(lengths=batch.lengths, keys=keys)
        return cls(tf.gather_nd(ids, places), places[:, 1], of_slot, blocks)

    def attend(self, parts: list[tf.Tensor], pattern: Pattern, site: DropoutSite | None, kernels: Kernels) -> tf.Tensor:
        return attend_by_block(parts, self.blocks, pattern, site, kernels)
