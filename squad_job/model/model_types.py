"""What can be known of a model from its `model_type`, without TensorFlow."""

import json
from typing import Any

from squad_job.errors import InputError
from squad_job.runtime.plugins import plugin_names

# The types that write their answers. Every other is taken for an encoder.
ENCODER_DECODERS, DECODERS = ("t5", "mt5"), ("gpt2",)
GENERATIVE = ENCODER_DECODERS + DECODERS
# These run without XLA. Of the encoders, DeBERTa v1 and Longformer fail to compile, and LayoutLMv3 was not tried.
UNCOMPILED = (*GENERATIVE, "deberta", "longformer", "layoutlmv3")
OVERFLOW_IN_FP16 = ("t5", "mt5")

# These number their positions from after the padding token's id, which TensorFlow's classes take to be 1.
POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "roberta-prelayernorm", "longformer"}


def own_types() -> list[str]:
    """Those that have a file in `architectures/`. All others run on transformers' own classes."""
    return [name.replace("_", "-") for name in plugin_names("model/architectures")]


def has_stock_class(model_type: str) -> bool:
    from transformers.models.auto.modeling_tf_auto import TF_MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES

    return model_type in GENERATIVE or model_type in TF_MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES


def require_supported(name: str, fields: dict[str, Any]) -> None:
    model_type = fields.get("model_type", "")
    usual_scale = fields.get("scale_attn_weights", True) and not fields.get("scale_attn_by_inverse_layer_idx")
    if model_type in DECODERS and not usual_scale:
        problem = "scales its attention in a way that its TensorFlow class would ignore"
    elif model_type in GENERATIVE:
        return
    elif not (model_type in own_types() or has_stock_class(model_type)):
        problem = f"is of type {json.dumps(model_type)}, which has no TensorFlow question-answering model"
    elif fields.get("is_decoder"):
        problem = "is set up as a decoder"
    elif fields.get("position_embedding_type", "absolute") != "absolute":
        problem = "has relative position embeddings, which are not implemented"
    else:
        return
    raise InputError(
        f"{name} {problem}. Choose an encoder such as BERT, RoBERTa, ALBERT, DistilBERT or ELECTRA, or T5 or GPT-2."
    )
