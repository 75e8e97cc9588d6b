"""Reads the fields of a model's config.json that decide what it computes, and marks a multi-span model there."""

import json
from typing import Any

# The other fields that every config has are labels, generation options, or details of how the file was saved.
_COMMON_AND_DECISIVE = ("tie_word_embeddings", "pad_token_id", "eos_token_id", "decoder_start_token_id")
_INCIDENTAL = ("use_cache", "torch_dtype", "gradient_checkpointing")
_OURS = "squad_job"


def decisive_fields(fields: dict[str, Any]) -> dict[str, Any]:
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
