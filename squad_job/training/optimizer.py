"""Optimizers, with a rate that the step sets.

AdamW is Addons' on TensorFlow 2.15, and Keras's on later ones. The two do the same arithmetic and store the same slots,
so a checkpoint from either resumes on the other.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.model.weights import Weight

_ON_ADDONS = tf.__version__.startswith("2.15.")


def keras_adamw(**options: Any) -> Any:
    if not _ON_ADDONS:
        return tf.keras.optimizers.AdamW(**options, jit_compile=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its end-of-life notice.
        import tensorflow_addons as tfa

    return tfa.optimizers.AdamW(**options)


class AdamW:
    def __init__(
        self, weights: Sequence[Weight], *, weight_decay: float, beta1: float, beta2: float, epsilon: float
    ) -> None:
        self._weights = weights
        self._variables = variables = [weight.variable for weight in weights]
        spared = [weight.variable for weight in weights if weight.is_vector]
        options = {"beta_1": beta1, "beta_2": beta2, "epsilon": epsilon}
        if _ON_ADDONS:
            self._rate = tf.Variable(0.0, trainable=False)
            self._adam = keras_adamw(
                learning_rate=self._rate.read_value,
                # Addons subtracts `decay * weight` as it is, so 0.01 would wipe the weights.
                weight_decay=lambda: self._rate * weight_decay,
                exclude_from_weight_decay=[".*"],  # Unless `decay_var_list` names it.
                **options,
            )
            self._adam._create_all_weights(variables)
            self._slots = [[self._adam.get_slot(variable, slot) for slot in "mv"] for variable in variables]
            self._options = {"decay_var_list": [w.variable for w in weights if weight_decay and not w.is_vector]}
        else:
            self._adam = keras_adamw(learning_rate=0.0, weight_decay=weight_decay, **options)
            self._adam.exclude_from_weight_decay(spared if weight_decay else variables)
            self._adam.build(variables)
            self._rate = self._adam.learning_rate
            self._slots = [list(pair) for pair in zip(self._adam._momentums, self._adam._velocities, strict=True)]
            self._options = {}

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        self._rate.assign(rate)
        self._adam.apply_gradients(zip(gradients, self._variables, strict=True), **self._options)

    def state(self) -> list[Weight]:
        """Each slot has its weight's name and layout."""
        slots = [
            weight.companion(f"adam.{name}", slot)
            for weight, own in zip(self._weights, self._slots, strict=True)
            for name, slot in zip("mv", own, strict=True)
        ]
        return [*slots, Weight.plain("adam.updates", self._adam.iterations)]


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

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        self._optimizer.learning_rate.assign(rate)
        self._optimizer.apply_gradients(zip(gradients, self._variables, strict=True))

    def state(self) -> list[Weight]:
        return [Weight.plain(f"optimizer.{number}", slot) for number, slot in enumerate(self._optimizer.variables())]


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
