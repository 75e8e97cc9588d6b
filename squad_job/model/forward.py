"""Chooses the forward pass, ours or the stock model's, and gives its logits by window."""

from functools import partial

import tensorflow as tf

from squad_job.data.windows import Batch
from squad_job.model.architectures.base import Encoder, EncoderArchitecture, own_architecture
from squad_job.model.generator import GRID, ROWS
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.gradients import WithGradient, custom_gradient
from squad_job.model.kernels.positions import MASKED
from squad_job.model.stock.forward import stock_logits
from squad_job.model.weights import Model

# Open shapes: a step is traced once, whatever the batch.
BATCH_SPEC = Batch._make([GRID] * 4 + [ROWS] * 4 + [tf.TensorSpec([None, 2, None])])


def encoder_of(model: Model, execution: Execution, *, gradients: bool) -> Encoder:
    architecture = None if execution.batching == "padded" else own_architecture(model.config)
    if isinstance(architecture, EncoderArchitecture):
        # The weights are looked up only as the pass is traced, after a method has added its adapters.
        return lambda *inputs: architecture.encoder(model.operands(), execution, gradients=gradients)(*inputs)
    return partial(stock_logits, model.stock, execution.kernels.dtype)


class Forward:
    def __init__(self, model: Model, execution: Execution, *, gradients: bool) -> None:
        self._max_length = execution.max_length
        self._encoder = encoder_of(model, execution, gradients=gradients)

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:
        """Returns start and end logits [windows, 2, max_length], masked beyond each window's end."""
        positions = tf.range(self._max_length)
        real = positions < batch.lengths[:, None]

        @custom_gradient
        def by_window(flat_logits: tf.Tensor) -> WithGradient:
            """Gathers logits [rows * width, 2] into [windows, max_length, 2]."""

            def gradient(d_logits: tf.Tensor) -> tf.Tensor:
                # No token is read twice, so a gather will do. A scatter would be serial under --full_determinism.
                places = tf.reshape((batch.segments - 1) * self._max_length + batch.positions, [-1])
                found = tf.gather(tf.reshape(d_logits, [-1, 2]), tf.maximum(places, 0))
                return tf.where(places[:, None] >= 0, found, 0.0)

            return tf.gather(flat_logits, tf.where(real, batch.offsets[:, None] + positions, 0)), gradient

        return tf.where(real[:, None], tf.transpose(by_window(self._encoder(batch, dropout)), [0, 2, 1]), MASKED)
