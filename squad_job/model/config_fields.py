"""The fields of a model's config.json that decide what it computes, though most do not change its weights' shapes."""

import json
from typing import Any

# The other fields that every config has are labels, generation options, or details of how the file was saved.
_COMMON_AND_DECISIVE = ("tie_word_embeddings", "pad_token_id", "eos_token_id", "decoder_start_token_id")
_INCIDENTAL = ("use_cache", "torch_dtype", "gradient_checkpointing")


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
