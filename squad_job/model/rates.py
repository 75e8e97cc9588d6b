"""Chooses the learning rate that suits a model and a method. The manual says where each figure comes from."""

import math
from dataclasses import replace
from typing import Any

from squad_job.config import Config
from squad_job.config.declaration import as_default, is_default
from squad_job.errors import InputError
from squad_job.model.model_types import DECODERS, ENCODER_DECODERS

# Each maps the greatest hidden size that a rate is for to that rate. A narrower model takes a higher one.
_ENCODERS = {256: 5e-4, 512: 2e-4, 768: 3e-5, math.inf: 2e-5}
_DEBERTAS = {512: 5e-5, 768: 2e-5, math.inf: 7e-6}
_T5S = {1024: 3e-4, math.inf: 1e-4}
_DECODERS = {1024: 1e-4, math.inf: 2e-5}
_BY_TYPE = {
    "albert": {math.inf: 3e-5},
    "modernbert": {768: 5e-5, math.inf: 2e-5},
    "deberta-v2": _DEBERTAS,
    **dict.fromkeys(ENCODER_DECODERS, _T5S),
    **dict.fromkeys(DECODERS, _DECODERS),
}
_LORA = {512: 3e-3, 1024: 1e-3, math.inf: 2e-4}


def with_default_rate(settings: Config, model_config: Any) -> Config:
    """Fills in --learning_rate if it was not given."""
    if not is_default(settings.learning_rate):
        return settings
    rates = _LORA if settings.lora_rank else _BY_TYPE.get(model_config.model_type, _ENCODERS)
    rate = next(rate for widest, rate in rates.items() if getattr(model_config, "hidden_size", 768) <= widest)
    if settings.end_learning_rate > rate:
        raise InputError(f"--end_learning_rate is above this model's --learning_rate, {rate:g}. Lower it.")
    return replace(settings, learning_rate=as_default(rate))
