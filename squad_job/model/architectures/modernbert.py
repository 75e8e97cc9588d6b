"""ModernBERT: rotary positions, a sliding window in most layers, a gated MLP, and a norm before each sublayer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.windows import Batch
from squad_job.model.architectures.base import Declared, Encoder, EncoderArchitecture, dense, lookup, norm, pair, table
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.gpu.fused.variants import LayerSizes
from squad_job.model.kernels.layouts import Slots, by_column, by_row
from squad_job.model.kernels.operands import ACTIVATIONS, Norm, Pair, activation
from squad_job.model.kernels.positions import Pattern, Rotation, rope_frequencies

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"  # as transformers 5 names the kinds of layer
_BASES = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}
_USE_UNSCALED_ROPE = "Choose a model with unscaled rotary positions."
_DROPOUTS_PER_LAYER = 3


class ModernBert(EncoderArchitecture):
    prefix, pytorch_class, head = "model", "ModernBertForQuestionAnswering", ("head", "classifier")
    adapted = ("attn.Wqkv",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for option in ("hidden_activation", "classifier_activation"):
            self.require(option, ACTIVATIONS)
        for option in ("is_decoder", "is_causal", "causal_mask"):
            self.require(option, [False], default=False)
        self.require("partial_rotary_factor", [1], default=1)
        radius = config.local_attention // 2
        self.require("sliding_window", [radius], default=radius)
        if config.local_attention < 2:
            self.refuse("local_attention", "Choose a model in which it is 2 or more.")
        hidden, heads = config.hidden_size, config.num_attention_heads
        if hidden % (2 * heads):
            self.refuse("num_attention_heads", "Each head needs an even share of hidden_size.")
        self._convert_rope_options()
        self._convert_layer_types()
        self.patterns = {_GLOBAL: Pattern(heads), _LOCAL: Pattern(heads, sliding_radius=radius)}
        self.fused_sizes = LayerSizes(hidden, heads, heads, hidden // heads, (None, radius), pre_norm=True)

    def _convert_rope_options(self) -> None:
        """Copies transformers 5's RoPE options to where transformers 4 reads them, so that an export suits both."""
        config = self.config
        if not _is_unscaled(getattr(config, "rope_scaling", None) or {}):
            self.refuse("rope_scaling", _USE_UNSCALED_ROPE)
        for kind, given in (getattr(config, "rope_parameters", None) or {}).items():
            if kind not in _BASES or not _is_unscaled(given or {}):
                self.refuse("rope_parameters", _USE_UNSCALED_ROPE)
            setattr(config, _BASES[kind], (given or {}).get("rope_theta", getattr(config, _BASES[kind])))
        if config.local_rope_theta is None:
            config.local_rope_theta = config.global_rope_theta

    def _convert_layer_types(self) -> None:
        """Turns transformers 5's `layer_types` into transformers 4's `global_attn_every_n_layers`."""
        config = self.config
        if (kinds := getattr(config, "layer_types", None)) and kinds != self.kinds:
            config.global_attn_every_n_layers = [*kinds, _GLOBAL].index(_GLOBAL, 1)
            if kinds != self.kinds:
                self.refuse("layer_types", f"Choose a model in which every n-th layer from the first has {_GLOBAL}.")

    @property
    def kinds(self) -> list[str]:
        return [_LOCAL if n % self.config.global_attn_every_n_layers else _GLOBAL for n in range(len(self.layers))]

    def is_for_another_model(self, name: str) -> bool:
        """Skips the head of a sequence or token classifier, which has the same name as ours."""
        saved_as = self.config.architectures or [self.pytorch_class]
        return name.startswith("classifier.") and self.pytorch_class not in saved_as

    def declare_weights(self) -> dict[str, Declared]:
        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        scale = partial(norm, size=hidden, bias=config.norm_bias)
        attn_dense, mlp_dense = partial(dense, bias=config.attention_bias), partial(dense, bias=config.mlp_bias)
        weights = table("embeddings.tok_embeddings", config.vocab_size, hidden) | scale("embeddings.norm")
        for number, layer in enumerate(self.layers):
            weights |= scale(f"{layer}.attn_norm") if number else {}
            weights |= attn_dense(f"{layer}.attn.Wqkv", hidden, 3 * hidden)
            weights |= attn_dense(f"{layer}.attn.Wo", hidden, hidden) | scale(f"{layer}.mlp_norm")
            weights |= mlp_dense(f"{layer}.mlp.Wi", hidden, 2 * inner) | mlp_dense(f"{layer}.mlp.Wo", inner, hidden)
        weights |= scale("final_norm") | dense("head.dense", hidden, hidden, bias=config.classifier_bias)
        return weights | scale("head.norm") | dense("classifier", hidden, 2)

    def encoder(self, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool) -> Encoder:
        return _Encoder(self, weights, execution, gradients=gradients)


def _is_unscaled(options: Any) -> bool:
    harmless = (("rope_type", "default"), ("type", "default"))
    return isinstance(options, dict) and all(item[0] == "rope_theta" or item in harmless for item in options.items())


class _Layer(NamedTuple):
    attention_norm: Norm | None  # The first layer has none.
    query_key_value: Pair
    attention_output: Pair
    mlp_norm: Norm
    expand: Pair
    contract: Pair


class _Encoder:
    def __init__(
        self, architecture: ModernBert, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool
    ) -> None:
        self._architecture, self._config, self._weights = architecture, architecture.config, weights
        self._kernels, self._has_one_row = execution.kernels, execution.has_one_row
        self._trace_layer = partial(execution.layer, gradients=gradients)

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:  # start and end logits, [rows * width, 2]
        config, kernels = self._config, self._kernels
        slots = Slots.of(batch, dropout.keys, has_one_row=self._has_one_row)
        head_dim, positions = config.hidden_size // config.num_attention_heads, slots.positions
        rotations = {
            kind: Rotation.at(positions, rope_frequencies(head_dim, getattr(config, base)))
            for kind, base in _BASES.items()
        }

        def layer(stream: Pair, weights: _Layer, *, sites_taken: tf.Tensor, **fixed: Any) -> Pair:
            return self._run_layer(stream, weights, replace(dropout, sites_taken=sites_taken), **fixed)

        run_layer = self._trace_layer(layer)
        x = lookup(self._weights["embeddings.tok_embeddings.weight"], by_column(batch.ids))
        x = kernels.normalize(x, self._norm("embeddings.norm"))
        stream = kernels.drop(x, slots.mask(dropout, config.embedding_dropout)), None
        for name, kind in zip(self._architecture.layers, self._architecture.kinds, strict=True):
            fixed = {"slots": slots, "rotation": rotations[kind], "pattern": self._architecture.patterns[kind]}
            stream = run_layer(stream, self._layer_weights(name), sites_taken=tf.constant(dropout.sites_taken), **fixed)
            dropout.sites_taken += _DROPOUTS_PER_LAYER
        return by_row(self._head(stream, slots, dropout), batch)

    def _run_layer(
        self, stream: Pair, weights: _Layer, dropout: Dropout, slots: Slots, rotation: Rotation, pattern: Pattern
    ) -> Pair:
        """Runs one layer. `stream` is the residual and the last sublayer's output, which the next norm adds up."""
        config, kernels = self._config, self._kernels
        if weights.attention_norm:
            x, branch = kernels.add_and_prenorm(*stream, weights.attention_norm)
        else:
            x, branch = stream[0], kernels.downcast(stream[0])
        pattern = pattern._replace(dropout=dropout.next_site(config.attention_dropout))
        branch, _ = kernels.project_and_attend(branch, [weights.query_key_value], rotation, slots.windows, pattern)
        branch = kernels.dense(branch, weights.attention_output)
        branch = kernels.drop(branch, slots.mask(dropout, config.attention_dropout))
        x, branch = kernels.add_and_prenorm(x, branch, weights.mlp_norm)
        branch = kernels.gated(branch, [weights.expand], activation(config.hidden_activation))
        return x, kernels.dense(kernels.drop(branch, slots.mask(dropout, config.mlp_dropout)), weights.contract)

    def _head(self, stream: Pair, slots: Slots, dropout: Dropout) -> tf.Tensor:
        config, kernels = self._config, self._kernels
        _, x = kernels.add_and_prenorm(*stream, self._norm("final_norm"))
        x = kernels.dense_and_activate(x, pair(self._weights, "head.dense"), activation(config.classifier_activation))
        x = kernels.drop(kernels.normalize(x, self._norm("head.norm")), slots.mask(dropout, config.classifier_dropout))
        matrix, bias = pair(self._weights, "classifier")
        return tf.nn.bias_add(tf.matmul(x, matrix), bias)

    def _layer_weights(self, name: str) -> _Layer:
        def linear(within: str) -> Pair:
            matrix, bias = pair(self._weights, f"{name}.{within}")
            return self._kernels.as_operand(matrix), bias

        first_norm = self._norm(f"{name}.attn_norm") if f"{name}.attn_norm.weight" in self._weights else None
        attention, mlp = (linear("attn.Wqkv"), linear("attn.Wo")), (linear("mlp.Wi"), linear("mlp.Wo"))
        return _Layer(first_norm, *attention, self._norm(f"{name}.mlp_norm"), *mlp)

    def _norm(self, name: str) -> Norm:
        return Norm(*pair(self._weights, name), self._config.norm_eps)


ARCHITECTURE = ModernBert
