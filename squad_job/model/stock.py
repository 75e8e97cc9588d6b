"""The transformers model's own forward pass, with our dropout and our mixed precision."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from transformers.modeling_tf_utils import TFConv1D

from squad_job.data.batches import Batch
from squad_job.model import kernels
from squad_job.model.dropout import Dropout
from squad_job.model.families import FAMILIES


class StockEncoder:
    def __init__(self, model: Any, dtype: tf.DType) -> None:
        self._model = model
        self._dtype = dtype

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:  # [slots, 2]
        inputs = {"input_ids": batch.ids, "attention_mask": tf.minimum(batch.segments, 1)}
        if "token_type_ids" in inspect.signature(self._model.call).parameters:
            inputs["token_type_ids"] = batch.types

        def forward() -> tf.Tensor:
            outputs = self._model(**inputs, training=False, return_dict=True)
            return tf.reshape(tf.stack([outputs.start_logits, outputs.end_logits], -1), [-1, 2])

        # AutoGraph adds seconds to a trace, but a model that we do not know may branch on tensors.
        plain = tf.executing_eagerly() or self._model.config.model_type in FAMILIES
        with layers_replaced(self._model, self._dtype, dropout):
            return forward() if plain else tf.function(forward)()


@contextmanager
def layers_replaced(model: Any, dtype: tf.DType, dropout: Dropout) -> Iterator[None]:
    """The caller's model is already built, so its layers' `call`s are swapped while we trace, then put back."""
    calls = [(layer, _call_for(layer, dtype, dropout)) for layer in model._flatten_layers()]
    replaced = [(layer, call) for layer, call in calls if call]
    for layer, call in replaced:
        vars(layer)["call"] = tf.autograph.experimental.do_not_convert(call)
    try:
        yield
    finally:
        for layer, _ in replaced:
            del vars(layer)["call"]


def _call_for(layer: Any, dtype: tf.DType, dropout: Dropout) -> Callable[..., tf.Tensor] | None:
    if isinstance(layer, tf.keras.layers.Dropout):
        return lambda inputs, training=None: dropout(inputs, layer.rate)
    if hasattr(layer, "drop_prob"):  # DeBERTa's own dropout layer
        return lambda inputs, training=None: dropout(inputs, layer.drop_prob)
    if dtype == tf.float32 or layer.name == "qa_outputs":
        return None
    if isinstance(layer, TFConv1D):  # GPT-2's dense layer
        return lambda x: kernels.product(x, layer.weight, dtype) + layer.bias
    if isinstance(layer, tf.keras.layers.Dense):

        def mixed_dense(inputs: tf.Tensor) -> tf.Tensor:
            outputs = kernels.product(inputs, layer.kernel, dtype)
            return layer.activation(outputs + layer.bias if layer.use_bias else outputs)

        return mixed_dense
    return None
