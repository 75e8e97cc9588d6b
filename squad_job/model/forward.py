"""Chooses the forward pass, and gives all three the same result: logits by window."""

from typing import Any

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.model.attention import MASKED, flat_attention, packed_attention
from squad_job.model.dropout import Dropout
from squad_job.model.encoder import UnpaddedEncoder
from squad_job.model.kernels import DTYPES
from squad_job.model.stock import StockEncoder

# Open shapes: a step is traced once, whatever the batch.
BATCH_SPEC = Batch._make(
    [
        *[tf.TensorSpec([None, None], tf.int32)] * 4,
        *[tf.TensorSpec([None], tf.int32)] * 4,
        tf.TensorSpec([None, 2, None]),
    ]
)


class Forward:
    def __init__(self, model: Any, *, batching: str, precision: str, max_length: int, gradients: bool) -> None:
        dtype = DTYPES[precision]
        self._max_length = max_length
        self._encoder: StockEncoder | UnpaddedEncoder
        if batching == "padded":
            self._encoder = StockEncoder(model, dtype)
        else:
            attention = flat_attention if batching == "flat" else packed_attention
            self._encoder = UnpaddedEncoder(model, attention, dtype, gradients=gradients)

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:
        """Start and end logits [windows, 2, max_length], masked beyond each window's end."""
        by_slot = self._encoder(batch, dropout)
        positions = tf.range(self._max_length)
        real = positions < batch.lengths[:, None]
        # Gathering from the transpose keeps the gradient dense.
        logits = tf.gather(tf.transpose(by_slot), tf.where(real, batch.offsets[:, None] + positions, 0), axis=1)
        return tf.where(real[:, None], tf.transpose(logits, [1, 0, 2]), MASKED)
