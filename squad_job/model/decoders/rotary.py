"""RoPE scaling, by which a model handles longer texts than it was first trained on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from squad_job.model.kernels.positions import rope_frequencies

Scaled = tuple[np.ndarray, float]  # the inverse frequencies, and a factor for queries and keys


def scaled_frequencies(config: Any, head_dim: int) -> Scaled:
    options = config.rope_scaling or {}
    frequencies, gain = SCALINGS[kind_of(options)](rope_frequencies(head_dim, config.rope_theta), options, config)
    return frequencies.astype(np.float32), gain


def kind_of(scaling: dict[str, Any]) -> str:
    return str(scaling.get("rope_type", scaling.get("type", "default")))


def _unscaled(frequencies: np.ndarray, options: dict[str, Any], config: Any) -> Scaled:
    return frequencies, 1.0


def _linear(frequencies: np.ndarray, options: dict[str, Any], config: Any) -> Scaled:
    return frequencies / options["factor"], 1.0


def _llama3(frequencies: np.ndarray, options: dict[str, Any], config: Any) -> Scaled:
    """Divides the low frequencies by `factor`, keeps the high ones, and interpolates between them."""
    turns = options["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    slowing = np.interp(turns, [options["low_freq_factor"], options["high_freq_factor"]], [1 / options["factor"], 1])
    return frequencies * slowing, 1.0


def _yarn(frequencies: np.ndarray, options: dict[str, Any], config: Any) -> Scaled:
    """Interpolates as Llama 3 does, but by a frequency's index, and also scales the attention scores."""
    factor, pairs = options["factor"], len(frequencies)
    length = options.get("original_max_position_embeddings") or config.max_position_embeddings

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(length / (2 * math.pi * times), config.rope_theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(options.get("beta_fast") or 32), pair_that_turns(options.get("beta_slow") or 1)
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    weights = options.get("mscale"), options.get("mscale_all_dim")
    usual = gain(options["mscale"]) / gain(options["mscale_all_dim"]) if all(weights) else gain(1)
    return frequencies * (1 - slowed + slowed / factor), options.get("attention_factor") or usual


SCALINGS: dict[str, Callable[[np.ndarray, dict[str, Any], Any], Scaled]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # It acts only beyond max_position_embeddings, which no window exceeds.
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
