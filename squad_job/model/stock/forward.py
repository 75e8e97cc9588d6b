"""The transformers model's own forward pass, with our dropout and our mixed precision."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from squad_job.data.windows import Batch
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.operands import product
from squad_job.model.model_types import has_own_architecture

Drop = Callable[[tf.Tensor, float], tf.Tensor]  # from a tensor and its rate
# Replaces a window's length in dropout's indices, where a tensor's axes may not be its tokens.
_ANY_LENGTH = 4099


def stock_logits(model: Any, dtype: tf.DType, batch: Batch, dropout: Dropout) -> tf.Tensor:  # [rows * width, 2]
    """Runs a transformers encoder on a padded batch, and returns its start and end logits."""
    inputs = {"input_ids": batch.ids, "attention_mask": tf.minimum(batch.segments, 1)}
    if "token_type_ids" in inspect.signature(model.call).parameters:
        inputs["token_type_ids"] = batch.types

    def forward() -> tf.Tensor:
        outputs = model(**inputs, training=False, return_dict=True)
        return tf.reshape(tf.stack([outputs.start_logits, outputs.end_logits], -1), [-1, 2])

    # AutoGraph adds seconds to a trace, but DeBERTa branches on tensors, and a model that we do not know may.
    known = has_own_architecture(model.config.model_type)
    skips_autograph = known and model.config.model_type != "deberta-v2"
    with layers_replaced(model, dtype, row_dropout(dropout, lengths=batch.lengths if known else None)):
        return forward() if skips_autograph or tf.executing_eagerly() else tf.autograph.to_graph(forward)()


def row_dropout(dropout: Dropout, *, lengths: tf.Tensor | None = None, left_padding: tf.Tensor | None = None) -> Drop:
    """Returns a dropout for [rows, tokens, features] and [rows, heads, tokens, tokens] that padding does not change.

    Given the rows' `lengths`, the masks equal those of our unpadded forward passes. A tensor with other axes gets a
    valid mask too, but one that depends on its batch.
    """

    def drop(x: tf.Tensor, rate: float) -> tf.Tensor:
        if x.shape.rank == 2 and lengths is not None:  # DeBERTa's relative position embeddings
            return dropout.drop_shared(x, rate)
        if not (site := dropout.next_site(rate)):
            return x
        sizes, windows = tf.unstack(tf.shape(x), x.shape.rank), tf.shape(dropout.keys)[0]
        rest, coordinates = tf.range(tf.reduce_prod(sizes[:-1])), list[tf.Tensor]()
        for size in reversed(sizes[1:-1]):
            rest, coordinates = rest // size, [rest % size, *coordinates]
        window, starts = rest % windows, rest // windows
        length = _ANY_LENGTH if lengths is None else tf.gather(lengths, window)
        shift = 0 if left_padding is None else tf.gather(left_padding, window)
        for coordinate in coordinates:
            starts = starts * length + coordinate
        columns = x.shape[-1] if x.shape.rank < 4 and x.shape[-1] else sizes[-1]
        starts = (starts - shift) * columns if x.shape.rank < 4 else (starts - shift) * length - shift
        return x * tf.reshape(site.rows(tf.gather(dropout.keys, window), starts, columns), sizes)

    return drop


@contextmanager
def layers_replaced(model: Any, dtype: tf.DType, drop: Drop = lambda x, rate: x) -> Iterator[None]:
    """Gives this model's layers our dropout and mixed precision for a while, by swapping `call`. Keras has no hooks."""
    calls = [(layer, _call_for(layer, dtype, drop)) for layer in model.submodules]
    replaced = [(layer, call) for layer, call in calls if call]
    for layer, call in replaced:
        vars(layer)["call"] = tf.autograph.experimental.do_not_convert(call)
    try:
        yield
    finally:
        for layer, _ in replaced:
            del vars(layer)["call"]


def _call_for(layer: Any, dtype: tf.DType, drop: Drop) -> Callable[..., tf.Tensor] | None:
    """Returns a `call` with our dropout or mixed precision for a Keras layer, or None to leave the layer as it is."""
    from transformers.modeling_tf_utils import TFConv1D

    if isinstance(layer, tf.keras.layers.Dropout):
        return lambda inputs, training=None: drop(inputs, layer.rate)
    if hasattr(layer, "drop_prob"):  # DeBERTa's own dropout layer
        return lambda inputs, training=None: drop(inputs, layer.drop_prob)
    if dtype == tf.float32 or layer.name == "qa_outputs":
        return None
    if isinstance(layer, TFConv1D):  # GPT-2's dense layer
        return lambda x: product(x, layer.weight, dtype) + layer.bias
    if isinstance(layer, tf.keras.layers.Dense):

        def mixed_dense(inputs: tf.Tensor) -> tf.Tensor:
            outputs = product(inputs, layer.kernel, dtype)
            return layer.activation(outputs + layer.bias if layer.use_bias else outputs)

        return mixed_dense
    return None
