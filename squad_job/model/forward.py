"""Chooses the forward pass, and gives all three the same result: logits by window."""

from typing import Any

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.model.attention import MASKED, flat_attention, packed_attention
from squad_job.model.dropout import Dropout
from squad_job.model.encoder import UnpaddedEncoder
from squad_job.model.gradients import custom_gradient
from squad_job.model.kernels import Kernels, WithGradient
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
    def __init__(self, model: Any, *, batching: str, kernels: Kernels, max_length: int, gradients: bool) -> None:
        self._max_length = max_length
        self._encoder: StockEncoder | UnpaddedEncoder
        if batching == "padded":
            self._encoder = StockEncoder(model, kernels.dtype)
        else:
            attention = flat_attention if batching == "flat" else packed_attention
            self._encoder = UnpaddedEncoder(model, attention, kernels, gradients=gradients)

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:
        """Start and end logits [windows, 2, max_length], masked beyond each window's end."""
        positions = tf.range(self._max_length)
        real = positions < batch.lengths[:, None]

        @custom_gradient
        def by_window(by_slot: tf.Tensor) -> WithGradient:
            """No slot is taken twice, so the gradient is a gather too. A scatter would be serial in an exact run."""

            def gradient(d_logits: tf.Tensor) -> tf.Tensor:
                places = tf.reshape((batch.segments - 1) * self._max_length + batch.positions, [-1])
                found = tf.gather(tf.reshape(d_logits, [-1, 2]), tf.maximum(places, 0))
                return tf.where(places[:, None] >= 0, found, 0.0)

            return tf.gather(by_slot, tf.where(real, batch.offsets[:, None] + positions, 0)), gradient

        return tf.where(real[:, None], tf.transpose(by_window(self._encoder(batch, dropout)), [0, 2, 1]), MASKED)
