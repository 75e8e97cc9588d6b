"""The blocks of a layer that normalises before each branch, and so carries its residual in float32.

Each is a function for `Kernels.fused`. A bias may be None.
"""

import tensorflow as tf

from squad_job.model.kernels.activations import activation
from squad_job.model.kernels.gradients import custom_gradient
from squad_job.model.kernels.layers import Kernels, Pair, wide


def normalized(kernels: Kernels, x: tf.Tensor, norm: Pair, epsilon: float) -> tf.Tensor:  # in float32
    gamma, beta = norm
    return kernels.normalize_and_drop(x, (gamma, tf.zeros_like(gamma) if beta is None else beta), epsilon, None)


def enter_branch(kernels: Kernels, x: tf.Tensor, added: tf.Tensor, norm: Pair, epsilon: float) -> Pair:
    """The residual with the last branch added, and the next branch's input."""
    x += wide(added)
    return x, tf.cast(normalized(kernels, x, norm, epsilon), kernels.dtype)


def activated(kernels: Kernels, x: tf.Tensor, name: str) -> tf.Tensor:  # in float32
    return custom_gradient(activation(name))(wide(x))


def gated(kernels: Kernels, x: tf.Tensor, name: str) -> tf.Tensor:
    """The activation of the first half of the features, times the second half."""
    inputs, gates = tf.split(x, 2, 1)
    return tf.cast(activated(kernels, inputs, name) * wide(gates), kernels.dtype)
