"""Defines the weights, types and activation functions that every back end's blocks take."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

DTYPES = {"fp32": tf.float32, "fp16": tf.float16, "bf16": tf.bfloat16}
Pair = tuple[tf.Tensor, tf.Tensor]  # often a weight and its bias, which may be None


class Adapted(NamedTuple):
    """A weight matrix with a LoRA adapter: `base + down @ up`. The sum is never formed, and nor is its gradient."""

    base: tf.Tensor  # [inputs, outputs]
    down: tf.Tensor  # [inputs, rank]
    up: tf.Tensor  # [rank, outputs]

    def __mul__(self, factor: Any) -> "Adapted":
        return Adapted(self.base * factor, self.down, self.up * factor)


class Norm(NamedTuple):
    """A LayerNorm's weights, or an RMS norm's if it is not `centered`."""

    scale: tf.Tensor
    bias: tf.Tensor | None
    epsilon: float
    centered: bool = True


class Update(NamedTuple):
    """The float32 scalars of one AdamW update. With a factor and a rate of 0 and betas of 1, it changes nothing."""

    factor: tf.Tensor  # scales the gradients. At 0, even those that are not finite become 0.
    rate: tf.Tensor
    decay: tf.Tensor
    beta1: tf.Tensor
    beta2: tf.Tensor
    beta1_power: tf.Tensor
    beta2_power: tf.Tensor
    epsilon: tf.Tensor


def to_fp32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def product(a: tf.Tensor, b: tf.Tensor, dtype: tf.DType, **transposes: bool) -> tf.Tensor:
    """Multiplies two matrices in `dtype`, and returns float32."""
    return to_fp32(tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype), **transposes))


def gelu(x: tf.Tensor) -> tf.Tensor:
    """Computes GELU in the form that ONNX Runtime fuses."""
    return x * (tf.math.erf(x / math.sqrt(2)) + 1.0) * 0.5


def tanh_gelu(x: tf.Tensor) -> tf.Tensor:
    """Approximates GELU in the exact form that XLA fuses into the cuBLAS matmul before it."""
    return x * (0.5 * (1.0 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * (x * x))))))


def silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


_IMPLEMENTED = {
    "gelu": gelu,
    "gelu_new": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "relu": tf.nn.relu,
    "silu": silu,
    "swish": silu,
}
ACTIVATIONS = (*_IMPLEMENTED, "gelu_10", "gelu_fast", "mish", "quick_gelu", "sigmoid", "tanh")
Activation = Callable[[tf.Tensor], tf.Tensor]


def activation(name: str) -> Activation:
    if name in _IMPLEMENTED:
        return _IMPLEMENTED[name]
    from transformers.activations_tf import get_tf_activation

    return get_tf_activation(name)
