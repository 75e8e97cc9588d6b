"""Activations, each with a function for its gradient that reuses what the forward pass computed."""

import math
from collections.abc import Callable
from functools import cache

import tensorflow as tf

Activated = tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]
Activation = Callable[[tf.Tensor], Activated]


def gelu(x: tf.Tensor) -> Activated:
    cdf = tf.math.erf(x * math.sqrt(0.5)) * 0.5 + 0.5

    def gradient(dy: tf.Tensor) -> tf.Tensor:
        density = tf.exp(tf.square(x) * -0.5 - 0.5 * math.log(2 * math.pi))
        return dy * (density * x + cdf)

    return x * cdf, gradient


def tanh_gelu(x: tf.Tensor) -> Activated:
    """GELU's tanh approximation, written with the identity (1 + tanh u) / 2 = sigmoid 2u."""
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    gate = tf.sigmoid((tf.square(x) * cubic + linear) * x)
    y = x * gate

    def gradient(dy: tf.Tensor) -> tf.Tensor:
        return dy * ((tf.square(x) * (3 * cubic) + linear) * y * (1 - gate) + gate)

    return y, gradient


def silu(x: tf.Tensor) -> Activated:
    gate = tf.tanh(x * 0.5) * 0.5 + 0.5  # the sigmoid, in the form that XLA computes fastest on a CPU
    y = x * gate
    return y, lambda dy: dy * (y * (1 - gate) + gate)


def cublas_gelu(x: tf.Tensor) -> tf.Tensor:
    """`tanh_gelu`, in the very form that XLA hands to cuBLAS with the product before it."""
    return x * (0.5 * (1.0 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * (x * x))))))


def fusable_gelu(x: tf.Tensor) -> tf.Tensor:
    """In the form that TensorFlow folds into the product before it, which it can only where no gradient is taken."""
    return ((tf.math.erf(x * math.sqrt(0.5)) + 1.0) * 0.5) * x


def portable_gelu(x: tf.Tensor) -> tf.Tensor:
    """In the form that ONNX Runtime fuses."""
    return x * (tf.math.erf(x / math.sqrt(2)) + 1.0) * 0.5


@cache
def as_programs(activation: Activation) -> list[Callable[..., tf.Tensor]]:
    """The activation of x + bias, and its gradient, compiled. Op by op, they take a CPU over a dozen passes."""

    def activate(x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return activation(tf.nn.bias_add(x, bias))[0]

    def activation_gradient(x: tf.Tensor, bias: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return activation(tf.nn.bias_add(x, bias))[1](dy)

    return [tf.function(each, jit_compile=True, autograph=False) for each in (activate, activation_gradient)]


_OUR_OWN = {"gelu": gelu, "gelu_new": tanh_gelu, "gelu_pytorch_tanh": tanh_gelu, "silu": silu, "swish": silu}
ACTIVATIONS = (*_OUR_OWN, "gelu_10", "gelu_fast", "mish", "quick_gelu", "relu", "sigmoid", "tanh")


@cache
def activation(name: str) -> Activation:
    def by_autodiff(x: tf.Tensor) -> Activated:
        from transformers.activations_tf import get_tf_activation

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = get_tf_activation(name)(x)
            return tape.gradient(y, x, dy)

        return get_tf_activation(name)(x), gradient

    return _OUR_OWN.get(name, by_autodiff)
