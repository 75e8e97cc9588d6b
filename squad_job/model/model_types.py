"""Tells what can be known of a model from its config.json, without TensorFlow."""

import json
from typing import Any, NoReturn

from squad_job.errors import InputError
from squad_job.runtime.plugins import plugin_names

# The types that generate their answers. Any other type is treated as an encoder.
ENCODER_DECODERS, LLAMAS = ("t5", "mt5"), ("llama", "mistral", "qwen2", "qwen3")
DECODERS, STOCK_GENERATIVE = ("gpt2", *LLAMAS), (*ENCODER_DECODERS, "gpt2")
GENERATIVE = ENCODER_DECODERS + DECODERS
# These run without XLA. Of the encoders, DeBERTa v1 and Longformer fail to compile, and LayoutLMv3 was not tried.
UNCOMPILED = (*STOCK_GENERATIVE, "deberta", "longformer", "layoutlmv3")
OVERFLOW_IN_FP16 = ("t5", "mt5")
# These number their positions from after the padding token's id, which TensorFlow's classes take to be 1.
POSITIONS_AFTER_PADDING = {"roberta", "xlm-roberta", "camembert", "roberta-prelayernorm", "longformer"}
# The other fields that every config has are labels, generation options, or details of how the file was saved.
_COMMON_AND_DECISIVE = ("tie_word_embeddings", "pad_token_id", "eos_token_id", "decoder_start_token_id")
_INCIDENTAL = ("use_cache", "torch_dtype", "gradient_checkpointing")
_OURS = "squad_job"


def family_of(model_type: str) -> str:
    return "generative" if model_type in GENERATIVE else "extractive"


def has_stock_class(model_type: str) -> bool:
    from transformers.models.auto.modeling_tf_auto import TF_MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES

    return model_type in STOCK_GENERATIVE or model_type in TF_MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES


def has_own_architecture(model_type: str) -> bool:
    """Whether it has a file in `architectures/`. Any other type runs on transformers' own class."""
    return model_type.replace("-", "_") in plugin_names("model/architectures")


def own_types() -> list[str]:
    from transformers import CONFIG_MAPPING

    return sorted(filter(has_own_architecture, CONFIG_MAPPING.keys()))


def require_batching(batching: str, model_type: str) -> None:
    if batching in ("flat", "packed") and not has_own_architecture(model_type):
        raise InputError(
            f"--batching {batching} serves {', '.join(own_types())}, but this model is {model_type}. "
            "Use --batching padded."
        )
    if batching == "padded" and not has_stock_class(model_type):
        raise InputError(
            f"--batching padded needs a TensorFlow class, and transformers has none for {model_type}. Drop it."
        )


def require_supported(name: str, fields: dict[str, Any]) -> None:
    from transformers import CONFIG_MAPPING

    model_type = str(fields.get("model_type"))
    usual_scale = fields.get("scale_attn_weights", True) and not fields.get("scale_attn_by_inverse_layer_idx")
    if model_type == "gpt2" and not usual_scale:
        _refuse(name, "scales its attention in a way that its TensorFlow class would ignore")
    if model_type in CONFIG_MAPPING and has_own_architecture(model_type):
        return
    if not has_stock_class(model_type):
        _refuse(name, f"is of type {json.dumps(fields.get('model_type'))}, which squad_job cannot run")
    require_plain_encoder(name, fields)


def require_plain_encoder(name: str, fields: dict[str, Any]) -> None:
    """Refuses the options that BERT's forward pass, ours or TensorFlow's, would ignore."""
    if fields.get("is_decoder") and fields["model_type"] not in GENERATIVE:
        _refuse(name, "is set up as a decoder")
    if fields.get("position_embedding_type", "absolute") != "absolute":
        _refuse(name, "has relative position embeddings, which are not implemented")


def _refuse(name: str, problem: str) -> NoReturn:
    raise InputError(
        f"{name} {problem}. Choose an encoder such as BERT, RoBERTa, ALBERT, DistilBERT, ELECTRA, DeBERTa or "
        "ModernBERT, or a generative model: Llama, Mistral, Qwen2, Qwen3, T5 or GPT-2."
    )


def first_position(config: Any) -> int:
    """Returns the row of the position embeddings that a window's first token takes."""
    if config.model_type in POSITIONS_AFTER_PADDING:
        padding = getattr(config, "pad_token_id", None)
        return (1 if padding is None else padding) + 1
    return 2 if config.model_type == "mpnet" else 0


def decisive_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a config.json that change what the model computes."""
    from transformers import PretrainedConfig  # Its import takes seconds.

    ignored = (PretrainedConfig().to_dict().keys() - _COMMON_AND_DECISIVE) | set(_INCIDENTAL)
    kept = {name: value for name, value in fields.items() if name not in ignored and not name.startswith("_")}
    return json.loads(json.dumps(kept, default=str))


def edits_between(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Describes each field that differs. One that only one side has is ignored, as transformers adds and drops some."""
    return {
        name: f"{name} in the model's config.json was {json.dumps(before[name])}, and is now {json.dumps(value)}"
        for name, value in now.items()
        if before.get(name, value) != value
    }


def is_marked_multi_span(config: Any) -> bool:
    return (getattr(config, "task_specific_params", None) or {}).get(_OURS) == {"multi_span": True}


def mark_multi_span(config: Any, *, is_on: bool) -> None:
    others = {name: value for name, value in (config.task_specific_params or {}).items() if name != _OURS}
    config.task_specific_params = others | {_OURS: {"multi_span": True}} if is_on else others or None
