"""Llama and SmolLM2: a decoder with grouped queries, rotary positions, RMS norms and a gated MLP."""

import math
from typing import Any, ClassVar

import numpy as np

from squad_job.model.architectures.base import Architecture, Declared, dense, norm, table
from squad_job.model.kernels.gpu.fused.variants import LayerSizes
from squad_job.model.kernels.operands import ACTIVATIONS
from squad_job.model.kernels.positions import rope_frequencies
from squad_job.model.weights import OUTPUT_LAYER

EMBEDDINGS = "embed_tokens.weight"
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
# Options of related models, with the values at which they change nothing.
_UNUSED = {
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}


class Llama(Architecture):
    prefix, pytorch_class, head = "model", "LlamaForCausalLM", ()
    adapted = ("q_proj", "v_proj")
    may_downcast = True
    has_qk_norm: ClassVar[bool] = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._convert_rope_options()
        self.require("hidden_act", ACTIVATIONS)
        for option, harmless in _UNUSED.items():
            self.require(option, [harmless], default=harmless)
        if config.num_attention_heads % config.num_key_value_heads:
            self.refuse("num_key_value_heads", "It must divide num_attention_heads.")
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        # For each layer, how many earlier tokens a token sees, or None for all. `sliding_window` counts the token too.
        self.sliding_radii = [None if size is None else size - 1 for size in self._sliding_windows()]
        if any(radius is not None and radius < 1 for radius in self.sliding_radii):
            self.refuse("sliding_window", "Choose a model in which it is 2 or more.")
        try:
            frequencies, self.gain = _scaled_rope(rope_frequencies(self.head_dim, config.rope_theta), config)
        except (KeyError, TypeError) as error:
            self.refuse("rope_scaling", f"A number is missing from it ({error}).")
        self.frequencies = frequencies.astype(np.float32)
        sizes = (config.hidden_size, config.num_attention_heads, config.num_key_value_heads, self.head_dim)
        radii = tuple(dict.fromkeys(self.sliding_radii))
        self.fused_sizes = LayerSizes(*sizes, radii, causal=True, pre_norm=True, centered=False)

    def _convert_rope_options(self) -> None:
        """Copies transformers 5's RoPE options to where transformers 4 reads them, so that an export suits both."""
        config = self.config
        option = "rope_parameters" if getattr(config, "rope_parameters", None) else "rope_scaling"
        scaling = getattr(config, option, None) or {}
        is_unnested = isinstance(scaling, dict) and not any(isinstance(each, dict) for each in scaling.values())
        if not is_unnested or _rope_type(scaling) not in _ROPE_TYPES or scaling.get("partial_rotary_factor", 1) != 1:
            self.refuse(option, f"Choose a model whose rope_type is one of {', '.join(_ROPE_TYPES)}, for whole heads.")
        if option == "rope_parameters":
            config.rope_theta = scaling.get("rope_theta", config.rope_theta)
        config.rope_scaling = None if _rope_type(scaling) == "default" else scaling

    def _sliding_windows(self) -> list[int | None]:
        self.require("sliding_window", [None])
        return [None] * len(self.layers)

    @property
    def biased(self) -> tuple[str, ...]:
        """The dense layers that have a bias."""
        in_attention = ("q_proj", "k_proj", "v_proj", "o_proj") * self.config.attention_bias
        return in_attention + ("gate_proj", "up_proj", "down_proj") * getattr(self.config, "mlp_bias", False)

    def full_name(self, name: str) -> str:
        return name if name == OUTPUT_LAYER else super().full_name(name)

    def declare_weights(self) -> dict[str, Declared]:
        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        linears = {
            "self_attn.q_proj": (hidden, queries),
            "self_attn.k_proj": (hidden, keys),
            "self_attn.v_proj": (hidden, keys),
            "self_attn.o_proj": (queries, hidden),
            "mlp.gate_proj": (hidden, inner),
            "mlp.up_proj": (hidden, inner),
            "mlp.down_proj": (inner, hidden),
        }
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim} if self.has_qk_norm else {}
        weights = table("embed_tokens", config.vocab_size, hidden)
        for layer in self.layers:
            for part, sizes in linears.items():
                weights |= dense(f"{layer}.{part}", *sizes, bias=part.endswith(self.biased))
            for part, size in norms.items():
                weights |= norm(f"{layer}.{part}", size, bias=False)
        weights |= norm("norm", hidden, bias=False)
        return weights | ({} if config.tie_word_embeddings else table("lm_head", config.vocab_size, hidden))


def _rope_type(options: dict[str, Any]) -> str:
    return str(options.get("rope_type", options.get("type", "default")))


def _scaled_rope(frequencies: np.ndarray, config: Any) -> tuple[np.ndarray, float]:
    """Applies `rope_scaling` to RoPE's inverse frequencies. Returns them, and a factor for queries and keys."""
    options = config.rope_scaling or {}
    match _rope_type(options):
        case "linear":
            return frequencies / options["factor"], 1.0
        case "llama3":  # Divides the low frequencies by `factor`, keeps the high ones, and interpolates between them.
            turns = options["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            limits = [options["low_freq_factor"], options["high_freq_factor"]]
            return frequencies * np.interp(turns, limits, [1 / options["factor"], 1]), 1.0
        case "yarn":
            return _yarn(frequencies, options, config)
    return frequencies, 1.0  # "dynamic" acts only beyond max_position_embeddings, which no window exceeds.


def _yarn(frequencies: np.ndarray, options: dict[str, Any], config: Any) -> tuple[np.ndarray, float]:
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


ARCHITECTURE = Llama
