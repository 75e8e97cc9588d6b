"""The parts of a decoder that act on each token separately: everything but attention itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.model.architectures.base import lookup, pair
from squad_job.model.architectures.llama import EMBEDDINGS, Llama
from squad_job.model.kernels.activations import activation
from squad_job.model.kernels.operands import Norm, Pair, to_fp32
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.kernels.positions import Rotation
from squad_job.model.weights import OUTPUT_LAYER

Stream = Pair  # The float32 residual and the last sublayer's output, [tokens, hidden]. The next norm adds them.


class Layer(NamedTuple):
    attention_norm: Norm
    query_key_value: list[Pair]
    qk_norms: list[Norm]  # for the queries and the keys, or empty
    attention_output: Pair
    mlp_norm: Norm
    gate: Pair
    expand: Pair
    contract: Pair


@dataclass(frozen=True)
class Layers:
    architecture: Llama
    weights: Mapping[str, Any]
    kernels: Kernels

    def layer(self, name: str) -> Layer:
        def dense(part: str) -> Pair:
            kernel, bias = pair(self.weights, f"{name}.{part}_proj")
            return self.kernels.as_operand(kernel), None if bias is None else to_fp32(bias)

        return Layer(
            self._norm(f"{name}.input_layernorm"),
            [dense(f"self_attn.{part}") for part in "qkv"],
            [self._norm(f"{name}.self_attn.{part}_norm") for part in "qk" if self.architecture.has_qk_norm],
            dense("self_attn.o"),
            self._norm(f"{name}.post_attention_layernorm"),
            *(dense(f"mlp.{part}") for part in ("gate", "up", "down")),
        )

    def embedded(self, ids: tf.Tensor) -> Stream:
        x = to_fp32(lookup(self.weights[EMBEDDINGS], ids))
        return x, self.kernels.downcast(tf.zeros_like(x))

    def rotation(self, positions: tf.Tensor) -> Rotation:
        return Rotation.at(positions, self.architecture.frequencies, self.architecture.gain)

    def before_attention(self, stream: Stream, layer: Layer, rotation: Rotation) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the residual [tokens, hidden], and q, k and v of [tokens, heads * head_dim] with RoPE applied."""
        kernels = self.kernels
        x, branch = kernels.enter_branch(*stream, layer.attention_norm)
        qkv = [kernels.dense(branch, each) for each in layer.query_key_value]
        for n, norm in enumerate(layer.qk_norms):
            heads = kernels.normalize(tf.reshape(qkv[n], [-1, self.architecture.head_dim]), norm)
            qkv[n] = tf.reshape(heads, [-1, qkv[n].shape[-1]])
        return x, [kernels.rotate(qkv[0], rotation), kernels.rotate(qkv[1], rotation), qkv[2]]

    def after_attention(self, x: tf.Tensor, attended: tf.Tensor, layer: Layer) -> Stream:
        kernels = self.kernels
        x, branch = kernels.enter_branch(x, kernels.dense(attended, layer.attention_output), layer.mlp_norm)
        branch = kernels.gated(branch, [layer.gate, layer.expand], activation(self.architecture.config.hidden_act))
        return x, kernels.dense(branch, layer.contract)

    def logits(self, stream: Stream) -> tf.Tensor:  # [tokens, vocabulary]
        _, x = self.kernels.enter_branch(*stream, self._norm("norm"))
        table = self.weights.get(OUTPUT_LAYER, self.weights[EMBEDDINGS])
        return to_fp32(self.kernels.matmul(x, tf.convert_to_tensor(table), transpose_b=True))

    def _norm(self, name: str) -> Norm:
        return Norm(to_fp32(pair(self.weights, name)[0]), None, self.architecture.config.rms_norm_eps, centered=False)
