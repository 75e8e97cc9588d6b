"""Optimizers, with a rate that the step sets.

They skip an update by arithmetic. A branch on a device's value would make the host wait for that value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.model.weights import Weight


class AdamW:
    """Keras's arithmetic, by the TensorFlow op that Keras's and Addons' optimizers call."""

    def __init__(
        self, weights: Sequence[Weight], *, weight_decay: float, beta1: float, beta2: float, epsilon: float
    ) -> None:
        self._weights, self._decay, self._betas, self._epsilon = weights, weight_decay, (beta1, beta2), epsilon
        self._moments = [[zeros(weight.variable.shape) for _ in "mv"] for weight in weights]
        self._updates = zeros([], tf.int64)

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, wanted: tf.Tensor) -> None:
        """Unless the update is `wanted`, the gradients must be zeros."""
        number = tf.cast(self._updates + 1, tf.float32)
        self._updates.assign_add(tf.cast(wanted, tf.int64))
        rate = tf.where(wanted, rate, 0.0)
        scalars = {"lr": rate, "epsilon": tf.constant(self._epsilon)}
        for name, beta in zip(("beta1", "beta2"), self._betas, strict=True):
            scalars |= {name: tf.where(wanted, beta, 1.0), f"{name}_power": tf.pow(beta, number)}
        for weight, (m, v), gradient in zip(self._weights, self._moments, gradients, strict=True):
            variable = weight.variable
            if self._decay and not weight.is_vector:
                variable.assign_sub(variable * (rate * self._decay), read_value=False)
            tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=m.handle, v=v.handle, grad=gradient, **scalars)

    def state(self) -> list[Weight]:
        """Each slot has its weight's name and layout."""
        slots = [
            weight.companion(f"adam.{name}", slot)
            for weight, own in zip(self._weights, self._moments, strict=True)
            for name, slot in zip("mv", own, strict=True)
        ]
        return [*slots, Weight.plain("adam.updates", self._updates)]


class OwnOptimizer:
    """A fresh copy of a caller's Keras optimizer, of the current kind or the legacy one."""

    def __init__(self, weights: Sequence[Weight], given: Any) -> None:
        self._variables = [weight.variable for weight in weights]
        settings = given.get_config() | {"learning_rate": 0.0}
        if isinstance(given, tf.keras.optimizers.legacy.Optimizer):
            self._optimizer = type(given).from_config(settings)
            self._optimizer._create_all_weights(self._variables)
        else:
            self._optimizer = type(given).from_config(settings | {"jit_compile": False})
            for spared in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_names"):  # Its config lacks them.
                if hasattr(given, spared):
                    setattr(self._optimizer, spared, getattr(given, spared))
            self._optimizer.build(self._variables)

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, wanted: tf.Tensor) -> None:
        changing = [*self._variables, *self._optimizer.variables()]
        before = [variable.read_value() for variable in changing]
        self._optimizer.learning_rate.assign(rate)
        self._optimizer.apply_gradients(zip(gradients, self._variables, strict=True))
        for variable, value in zip(changing, before, strict=True):
            variable.assign(tf.where(wanted, variable, value))

    def state(self) -> list[Weight]:
        return [Weight.plain(f"optimizer.{number}", slot) for number, slot in enumerate(self._optimizer.variables())]


def zeros(shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def make_optimizer(weights: Sequence[Weight], config: Config, given: Any) -> AdamW | OwnOptimizer:
    if given is not None:
        return OwnOptimizer(weights, given)
    betas = {"beta1": config.adam_beta1, "beta2": config.adam_beta2}
    return AdamW(weights, weight_decay=config.weight_decay, epsilon=config.adam_epsilon, **betas)


def restarter(state: Sequence[Weight]) -> Callable[[], None]:
    """Takes a new optimizer's state, in which each slot holds one value, and returns a way back to it."""
    fills = [(weight.variable, tf.reduce_max(weight.variable)) for weight in state]

    def restart() -> None:
        for variable, fill in fills:
            variable.assign(tf.fill(variable.shape, fill))

    return restart


def rate_of(given: Any) -> Any:
    """A caller's optimizer's learning rate: a number, or a schedule."""
    if not isinstance(given, tf.keras.optimizers.Optimizer | tf.keras.optimizers.legacy.Optimizer):
        raise InputError(f"The optimizer is a {type(given).__name__}. Pass an instance from tf.keras.optimizers.")
    rate = given.get_config()["learning_rate"]
    if isinstance(rate, dict):
        return given._learning_rate if hasattr(given, "_learning_rate") else given.learning_rate
    return float(f"{rate:.7g}")  # It has been through float32.
