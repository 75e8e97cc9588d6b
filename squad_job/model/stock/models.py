"""Makes a transformers TensorFlow model, or takes a caller's, and names its variables as PyTorch does."""

from functools import partial
from typing import Any

import tensorflow as tf

from squad_job.errors import InputError
from squad_job.model.files.tensors import pytorch_name
from squad_job.model.model_types import (
    DECODERS,
    ENCODER_DECODERS,
    GENERATIVE,
    POSITIONS_AFTER_PADDING,
    first_position,
    require_plain_encoder,
    require_supported,
)
from squad_job.model.weights import Model, Weight


def new_stock_model(config: Any) -> Model:
    from transformers import TFAutoModelForCausalLM, TFAutoModelForQuestionAnswering, TFAutoModelForSeq2SeqLM

    if config.model_type in DECODERS and not config.tie_word_embeddings:
        from squad_job.model.stock.untied_gpt2 import TFGPT2LMHeadModel

        return as_model(TFGPT2LMHeadModel(config))
    kinds = dict.fromkeys(ENCODER_DECODERS, TFAutoModelForSeq2SeqLM) | dict.fromkeys(DECODERS, TFAutoModelForCausalLM)
    return as_model(kinds.get(config.model_type, TFAutoModelForQuestionAnswering).from_config(config))


def as_model(stock: Any) -> Model:
    if isinstance(stock, Model):  # as `load_model` returns for a type that transformers has no class for
        return stock
    _require_usable(stock)
    if not stock.built:
        stock.build_in_name_scope()
    number_positions(stock)
    prefix, pytorch_class = stock.base_model_prefix, type(stock).__name__.removeprefix("TF")
    # Some classes carry a pooler, which question answering never uses and PyTorch's classes lack.
    weights = [w for w in map(_weight_of, stock.weights) if not w.name.removeprefix(f"{prefix}.").startswith("pooler.")]
    return Model(stock.config, weights, prefix, pytorch_class, ("qa_outputs",), stock)


def number_positions(stock: Any) -> None:
    """Corrects the TensorFlow classes that number positions otherwise than PyTorch's."""
    if stock.config.model_type in POSITIONS_AFTER_PADDING:  # RoBERTa's class assumes a pad_token_id of 1.
        getattr(stock, stock.base_model_prefix).embeddings.padding_idx = first_position(stock.config) - 1
    elif stock.config.model_type == "mpnet":
        # A distance of 64 lies just on a bucket's edge, and a graph's optimiser would round it into the one below.
        encoder = stock.mpnet.encoder
        encoder._relative_position_bucket = partial(type(encoder)._relative_position_bucket, max_distance=128 - 1e-6)


def _weight_of(variable: tf.Variable) -> Weight:
    name, transposed = pytorch_name(variable.name, variable.shape)
    size = variable.shape.num_elements()
    reshaped_to: tuple[int, ...] | None = None
    if name.endswith("key_conv_attn_layer.depthwise.weight"):  # ConvBERT's
        reshaped_to = (variable.shape[1], 1, variable.shape[0])
    elif name.endswith("key_conv_attn_layer.bias"):
        reshaped_to = (size, 1)
    elif name.endswith(".bias") and variable.shape == (1, size):  # GPT-2's
        reshaped_to = (size,)
    return Weight(name, variable, transposed, reshaped_to)


def _require_usable(stock: Any) -> None:
    kind = type(stock).__name__
    is_tensorflow = hasattr(stock, "build_in_name_scope")
    generates = is_tensorflow and stock.config.model_type in GENERATIVE and stock.can_generate()
    if not (generates or (is_tensorflow and hasattr(stock, "qa_outputs"))):
        raise InputError(f"The model is a {kind}. Pass a TensorFlow question-answering model, as load_model returns.")
    require_supported(kind, stock.config.to_dict())
    require_plain_encoder(kind, stock.config.to_dict())
    if stock.compute_dtype != "float32":
        raise InputError(
            f"The model was built under the Keras policy {stock.dtype_policy.name}. Build it under float32: "
            "the job does its own mixed precision."
        )
