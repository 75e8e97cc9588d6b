"""Records in config.json that a model's logits are tags. Unlike our record, that survives `save_pretrained`."""

from typing import Any

_OURS = "squad_job"


def is_marked_multi_span(config: Any) -> bool:
    return (getattr(config, "task_specific_params", None) or {}).get(_OURS) == {"multi_span": True}


def mark_multi_span(config: Any, *, is_on: bool) -> None:
    others = {name: value for name, value in (config.task_specific_params or {}).items() if name != _OURS}
    config.task_specific_params = others | {_OURS: {"multi_span": True}} if is_on else others or None
