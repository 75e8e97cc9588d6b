"""The activation functions, by their names in config.json."""

import math
from collections.abc import Callable

import tensorflow as tf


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
