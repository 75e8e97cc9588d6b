"""The arithmetic of a decoder that takes each token on its own: all but attention itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.model.architectures.base import pair
from squad_job.model.architectures.llama import EMBEDDINGS, Llama
from squad_job.model.kernels.gradients import custom_gradient
from squad_job.model.kernels.layers import Kernels, Pair, product, wide
from squad_job.model.kernels.positions import Rotation, rotated
from squad_job.model.kernels.prenorm import activated
from squad_job.model.weights import OUTPUT_LAYER

Stream = Pair  # the residual in float32, and the last branch, which the next norm adds to it in the same pass


class Layer(NamedTuple):
    attention_norm: tf.Tensor
    query_key_value: list[Pair]
    head_norms: list[tf.Tensor]  # of queries and keys, if they have them
    attention_output: Pair
    mlp_norm: tf.Tensor
    gate: Pair
    expand: Pair
    contract: Pair


@dataclass(frozen=True)
class Layers:
    architecture: Llama
    weights: Mapping[str, Any]
    kernels: Kernels

    def layer(self, name: str) -> Layer:
        def scale(part: str) -> tf.Tensor:
            return self._scale(f"{name}.{part}")

        def dense(part: str) -> Pair:
            kernel, bias = pair(self.weights, f"{name}.{part}_proj")
            return self.kernels.narrowed(kernel), None if bias is None else wide(bias)

        return Layer(
            scale("input_layernorm"),
            [dense(f"self_attn.{part}") for part in "qkv"],
            [scale(f"self_attn.{part}_norm") for part in "qk" if self.architecture.normalizes_heads],
            dense("self_attn.o"),
            scale("post_attention_layernorm"),
            *(dense(f"mlp.{part}") for part in ("gate", "up", "down")),
        )

    def embedded(self, ids: tf.Tensor) -> Stream:
        # Once a variable has been gathered from, TensorFlow copies it for each whole read, such as a tied head's.
        x = wide(tf.gather(tf.convert_to_tensor(self.weights[EMBEDDINGS]), ids))
        return x, self.kernels.narrowed(tf.zeros_like(x))

    def rotation(self, positions: tf.Tensor) -> Rotation:
        return Rotation.at(positions, self.architecture.frequencies, self.architecture.gain).of_one_part()

    def before_attention(self, stream: Stream, layer: Layer, rotation: Rotation) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The residual, and the queries, keys and values."""
        x, branch = self._enter_branch(stream, layer.attention_norm)
        parts = [self.kernels.dense(branch, each) for each in layer.query_key_value]
        for n, scale in enumerate(layer.head_norms):
            heads = tf.reshape(parts[n], [-1, self.architecture.depth])
            heads = self.kernels.fused(_normalized, heads, scale, epsilon=self.architecture.config.rms_norm_eps)
            parts[n] = tf.reshape(heads, [-1, parts[n].shape[-1]])
        return x, [*(rotated(self.kernels, part, rotation) for part in parts[:2]), parts[2]]

    def after_attention(self, x: tf.Tensor, attended: tf.Tensor, layer: Layer) -> Stream:
        kernels = self.kernels
        x, branch = self._enter_branch((x, kernels.dense(attended, layer.attention_output)), layer.mlp_norm)
        halves = (kernels.dense(branch, each) for each in (layer.gate, layer.expand))
        branch = kernels.fused(_gated, *halves, name=self.architecture.config.hidden_act)
        return x, kernels.dense(branch, layer.contract)

    def logits(self, stream: Stream) -> tf.Tensor:  # [tokens, vocabulary]
        _, x = self._enter_branch(stream, self._scale("norm"))
        table = self.weights.get(OUTPUT_LAYER, self.weights[EMBEDDINGS])
        return product(x, table, self.kernels.dtype, transpose_b=True)

    def _scale(self, norm: str) -> tf.Tensor:
        return wide(pair(self.weights, norm)[0])

    def _enter_branch(self, stream: Stream, scale: tf.Tensor) -> Pair:
        """The residual with the last branch added, and the next branch's input."""
        fused, epsilon = self.kernels.fused, self.architecture.config.rms_norm_eps

        @custom_gradient
        def entered(x: tf.Tensor, added: tf.Tensor, scale: tf.Tensor) -> tuple[Pair, Callable[..., Any]]:
            total, factors, branch = fused(_added_and_normalized, x, added, scale, epsilon=epsilon)

            def gradient(d_total: tf.Tensor, d_branch: tf.Tensor) -> tuple[tf.Tensor, ...]:
                """The scale's is a program of its own, which never runs if the scale is frozen."""
                d_total = tf.convert_to_tensor(d_total)  # After a gather, it is sparse.
                d_stream = fused(_stream_gradient, total, factors, scale, d_total, d_branch)
                return *d_stream, fused(_scale_gradient, total, factors, d_branch)

            return (total, branch), gradient

        return entered(*stream, scale)


def _factors(x: tf.Tensor, epsilon: float) -> tf.Tensor:
    return tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + epsilon)


def _normalized(kernels: Kernels, x: tf.Tensor, scale: tf.Tensor, epsilon: float) -> tf.Tensor:
    return tf.cast(wide(x) * _factors(wide(x), epsilon) * scale, kernels.dtype)


def _added_and_normalized(
    kernels: Kernels, x: tf.Tensor, added: tf.Tensor, scale: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, ...]:
    x += wide(added)
    factors = _factors(x, epsilon)
    return x, factors, tf.cast(x * factors * scale, kernels.dtype)


def _stream_gradient(
    kernels: Kernels, x: tf.Tensor, factors: tf.Tensor, scale: tf.Tensor, dx: tf.Tensor, d_branch: tf.Tensor
) -> Stream:
    d_unit = wide(d_branch) * scale
    dx += d_unit * factors - x * (factors * tf.square(factors) * tf.reduce_mean(d_unit * x, -1, keepdims=True))
    return dx, tf.cast(dx, kernels.dtype)


def _scale_gradient(kernels: Kernels, x: tf.Tensor, factors: tf.Tensor, d_branch: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x * factors * wide(d_branch), 0)


def _gated(kernels: Kernels, gates: tf.Tensor, x: tf.Tensor, name: str) -> tf.Tensor:
    return tf.cast(activated(kernels, gates, name) * wide(x), kernels.dtype)
