"""Refuses a model that cannot fit in a rank's memory, from its config alone.

It counts only what does not depend on the batch size: the weights, the gradients and the optimizer's state.
"""

import math
from collections.abc import Sequence
from typing import Any

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.model.architectures.base import Architecture, own_architecture
from squad_job.model.kernels.execution import choose_precision
from squad_job.model.kernels.operands import DTYPES
from squad_job.runtime import devices

_FLOAT32 = 4
_BYTES_TO_TRAIN = 5 * _FLOAT32  # A weight, Adam's two moments, and its gradient alone and in the allreduce buffer.
_ADVISED_SHARE = 0.8  # A method is advised only if it leaves a batch some room.
FULL, LORA, BADAM = "full fine-tuning", "--lora_rank 8", "--badam_switch_steps 50"


def least_bytes(architecture: Architecture, method: str | None, precision: str) -> int:
    """Returns a lower bound on the memory for training by `method`, or for inference if that is None."""
    sizes = {name: math.prod(each.shape) for name, each in architecture.declare_weights().items()}
    frozen = sum(sizes.values()) * (DTYPES[precision].size if architecture.may_downcast else _FLOAT32)
    if method in (None, LORA):  # Adapters add a few percent at most.
        return frozen
    if method == BADAM:
        top = f"{architecture.layers[-1]}."
        return frozen + _BYTES_TO_TRAIN * sum(size for name, size in sizes.items() if name.startswith(top))
    return _BYTES_TO_TRAIN * sum(sizes.values())


def require_room(config: Any, settings: Config, *, training: bool) -> None:
    if not (architecture := own_architecture(config)):
        return
    method = LORA if settings.lora_rank else BADAM if settings.badam_switch_steps else FULL
    precision, capacity = choose_precision(settings, config.model_type, training=training), devices.memory()
    if (needed := least_bytes(architecture, method if training else None, precision)) > capacity:
        raise InputError(
            f"{config.name_or_path} needs at least {_in_gb(needed)} to {'train' if training else 'answer'} in "
            f"{precision} with these flags, but each rank has {_in_gb(capacity)}. "
            + _advice(architecture, [LORA, BADAM] if training else [None], precision, capacity)
        )


def _advice(architecture: Architecture, methods: Sequence[str | None], precision: str, capacity: int) -> str:
    for tried, flag in ((precision, None), ("bf16", "--precision bf16")):
        needs = {" ".join(filter(None, [each, flag])): least_bytes(architecture, each, tried) for each in methods}
        if fits := [f"{flags} ({_in_gb(need)})" for flags, need in needs.items() if need <= _ADVISED_SHARE * capacity]:
            return f"It would fit with {' or '.join(fits)}."
    flags = min(needs, key=needs.__getitem__)
    return f"Even {flags} needs {_in_gb(needs[flags])} and room for a batch. Choose a smaller model, or more memory."


def _in_gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
