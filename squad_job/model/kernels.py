"""The encoder's building blocks. Inputs and outputs are float32; only matrix products use a narrower type."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

DTYPES = {"fp32": tf.float32, "fp16": tf.float16, "bf16": tf.bfloat16}


def product(a: tf.Tensor, b: tf.Tensor, dtype: tf.DType, *, transpose_b: bool = False) -> tf.Tensor:
    return tf.cast(tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype), transpose_b=transpose_b), tf.float32)


def dense(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.nn.bias_add(product(x, kernel, dtype), bias)


def layer_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    """LayerNorm over [tokens, hidden] with its closed-form gradient. Keras's takes a dozen small ops each way."""

    @tf.custom_gradient
    def normalize(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        centred = x - _row_mean(x)
        scale = tf.math.rsqrt(_row_mean(tf.square(centred)) + epsilon)
        unit = centred * scale

        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
            d_unit = dy * gamma
            dx = (d_unit - _row_mean(d_unit) - unit * _row_mean(d_unit * unit)) * scale
            return dx, tf.reduce_sum(dy * unit, 0), tf.reduce_sum(dy, 0)

        return tf.nn.bias_add(unit * gamma, beta), gradient

    return normalize(x, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta))


def _row_mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)


@tf.custom_gradient
def gelu(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """The exact GELU, with a gradient that reuses the forward pass's erf."""
    cdf = tf.math.erf(x * math.sqrt(0.5)) * 0.5 + 0.5

    def gradient(dy: tf.Tensor) -> tf.Tensor:
        density = tf.exp(tf.square(x) * -0.5 - 0.5 * math.log(2 * math.pi))
        return dy * (density * x + cdf)

    return x * cdf, gradient


@tf.custom_gradient
def tanh_gelu(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """GELU's tanh approximation, written with the identity (1 + tanh u) / 2 = sigmoid 2u."""
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    gate = tf.sigmoid((tf.square(x) * cubic + linear) * x)
    y = x * gate

    def gradient(dy: tf.Tensor) -> tf.Tensor:
        return dy * ((tf.square(x) * (3 * cubic) + linear) * y * (1 - gate) + gate)

    return y, gradient


def fusable_gelu(x: tf.Tensor) -> tf.Tensor:
    """In the form that TensorFlow folds into the product before it, which it can only where no gradient is taken."""
    return ((tf.math.erf(x * math.sqrt(0.5)) + 1.0) * 0.5) * x


def activation(name: str, *, gradients: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    from transformers.activations_tf import get_tf_activation

    return {"gelu": gelu if gradients else fusable_gelu, "gelu_new": tanh_gelu}.get(name) or get_tf_activation(name)
