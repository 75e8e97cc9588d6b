"""Applies gradients, by our AdamW or a caller's Keras optimizer, and scales the loss for fp16.

A compiled step skips an update by arithmetic. A branch on a device's value would make the host wait for that value.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.config.groups import OptimizerSettings
from squad_job.errors import InputError
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.operands import Update
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.weights import Weight
from squad_job.runs.overrides import SPARED_FROM_DECAY, optimizer_config, schedule_of
from squad_job.training.sums import Bundle, bundles_of

_INITIAL_SCALE = 2.0**15
_GROWTH_INTERVAL = 2000  # updates with no overflow


class AdamW:
    """Updates the weights as Keras's AdamW does, with one pair of moments for each bundle of weights."""

    def __init__(
        self, weights: Sequence[Weight], depths: Sequence[int], settings: OptimizerSettings, kernels: Kernels
    ) -> None:
        self._weights, self._kernels, self._decay = weights, kernels, settings.weight_decay
        self._betas, self._epsilon = (settings.adam_beta1, settings.adam_beta2), settings.adam_epsilon
        self._rate_scales = [settings.layerwise_lr_decay**depth for depth in depths]
        # The gradients come in bundles. One whose weights learn at different rates is updated in parts.
        self._parts = [self._by_rate(each) for each in bundles_of([weight.variable.shape for weight in weights])]
        self._bundles = list(itertools.chain(*self._parts))
        self._moments = [(zeros(bundle.shape), zeros(bundle.shape)) for bundle in self._bundles]
        self._updates = zeros([], tf.int64)

    def apply(self, gradients: Sequence[tf.Tensor], factor: tf.Tensor, rate: tf.Tensor, finite: tf.Tensor) -> None:
        """Applies flat gradients, one for each bundle, times `factor`. Unless `finite`, that must be 0: a no-op."""
        step = tf.cast(self._updates + 1, tf.float32)
        self._updates.assign_add(tf.cast(finite, tf.int64))
        beta1, beta2 = self._betas
        update = Update(
            factor=factor,
            rate=tf.where(finite, rate, 0.0),
            decay=tf.constant(self._decay, tf.float32),
            beta1=tf.where(finite, beta1, 1.0),
            beta2=tf.where(finite, beta2, 1.0),
            beta1_power=tf.pow(beta1, step),
            beta2_power=tf.pow(beta2, step),
            epsilon=tf.constant(self._epsilon, tf.float32),
        )
        pieces = itertools.chain(*map(_split_among, self._parts, gradients))
        for bundle, moments, gradient in zip(self._bundles, self._moments, pieces, strict=True):
            weights, scale = [self._weights[index] for index in bundle.shapes], self._rate_scales[min(bundle.shapes)]
            decays = [bool(self._decay) and not weight.is_vector for weight in weights]
            scaled = update if scale == 1 else update._replace(rate=update.rate * scale)
            self._kernels.adamw([weight.variable for weight in weights], decays, moments, gradient, scaled)

    def _by_rate(self, bundle: Bundle) -> list[Bundle]:
        runs = itertools.groupby(bundle.shapes.items(), lambda item: self._rate_scales[item[0]])
        return [Bundle(dict(run)) for _, run in runs]

    def variables(self) -> list[tf.Variable]:
        return [*itertools.chain(*self._moments), self._updates]

    def state(self) -> list[Weight]:
        """Returns what a checkpoint holds: each weight's two moments, named and laid out as it is, and a count."""
        saved = []
        for bundle, moments in zip(self._bundles, self._moments, strict=True):
            for (index, shape), start in zip(bundle.shapes.items(), np.cumsum([0, *bundle.sizes]), strict=False):
                weight = self._weights[index]
                for name, moment in zip("mv", moments, strict=True):
                    variable = _Slice(moment, start, shape) if len(bundle.sizes) > 1 else moment
                    saved.append(replace(weight, name=f"adam.{name}.{weight.name}", variable=variable))
        return [*saved, Weight("adam.updates", self._updates)]


def _split_among(parts: Sequence[Bundle], vector: tf.Tensor) -> list[tf.Tensor]:
    return tf.split(vector, [sum(part.sizes) for part in parts]) if len(parts) > 1 else [vector]


class _Slice:
    """Lets a checkpoint read and assign a part of a vector as if it were a variable."""

    def __init__(self, vector: tf.Variable, start: int, shape: tf.TensorShape) -> None:
        self._vector, self._part = vector, slice(start, start + shape.num_elements())
        self.shape, self.dtype = shape, vector.dtype

    def numpy(self) -> np.ndarray:
        return self._vector[self._part].numpy().reshape(self.shape)

    def assign(self, value: np.ndarray) -> None:
        self._vector[self._part].assign(value.ravel())


class OwnOptimizer:
    """Runs a fresh copy of a caller's Keras optimizer, with the same methods as `AdamW`."""

    def __init__(self, weights: Sequence[Weight], given: Any, *, compiled: bool) -> None:
        self._variables, self._compiled = [weight.variable for weight in weights], compiled
        config = optimizer_config(given) | {"learning_rate": 0.0, "jit_compile": False}
        self._optimizer = type(given).from_config(config)
        for exclusion in SPARED_FROM_DECAY:
            if hasattr(given, exclusion):
                setattr(self._optimizer, exclusion, getattr(given, exclusion))
        self._optimizer.build(self._variables)

    def apply(self, gradients: Sequence[tf.Tensor], factor: tf.Tensor, rate: tf.Tensor, finite: tf.Tensor) -> None:
        gradients = [tf.math.multiply_no_nan(gradient, factor) for gradient in gradients]
        bundles = bundles_of([variable.shape for variable in self._variables])
        by_index = ChainMap(*(bundle.split(vector) for bundle, vector in zip(bundles, gradients, strict=True)))
        self._optimizer.learning_rate.assign(rate)

        def update() -> None:
            self._optimizer.apply_gradients([(by_index[index], each) for index, each in enumerate(self._variables)])

        if not self._compiled:  # Outside XLA, undoing the update would take a copy of all the state.
            tf.cond(finite, update, lambda: None)
            return
        changing = [*self._variables, *self.variables()]
        before = [variable.read_value() for variable in changing]
        update()
        for variable, value in zip(changing, before, strict=True):
            variable.assign(tf.where(finite, variable, value))

    def variables(self) -> list[tf.Variable]:
        return list(self._optimizer.variables())

    def state(self) -> list[Weight]:
        return [Weight(f"optimizer.{number}", variable) for number, variable in enumerate(self.variables())]


def zeros(shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def make_optimizer(
    weights: Sequence[Weight], depths: Sequence[int], settings: OptimizerSettings, execution: Execution, given: Any
) -> AdamW | OwnOptimizer:
    """Returns our AdamW, or a copy of the `given` optimizer. `depths` are the weights', for --layerwise_lr_decay."""
    if given is None:
        return AdamW(weights, depths, settings, execution.kernels)
    return OwnOptimizer(weights, given, compiled=execution.compiles_each_shape)


def restarter(variables: Sequence[tf.Variable]) -> Callable[[], None]:
    """Returns a function that resets an optimizer's variables to their present values, each a constant fill."""
    fills = [(variable, tf.reduce_max(variable)) for variable in variables]

    def restart() -> None:
        for variable, fill in fills:
            variable.assign(tf.fill(variable.shape, fill))

    return restart


def rate_of(given: Any) -> Any:
    """Checks a caller's optimizer, and returns its learning rate: a number, or a schedule."""
    if isinstance(given, tf.keras.optimizers.legacy.Optimizer):
        raise InputError("The optimizer is a legacy one. Use tf.keras.optimizers, not tf.keras.optimizers.legacy.")
    if not isinstance(given, tf.keras.optimizers.Optimizer):
        raise InputError(f"The optimizer is a {type(given).__name__}. Pass an instance from tf.keras.optimizers.")
    return schedule_of(given) or float(f"{given.get_config()['learning_rate']:.7g}")  # It has been through float32.


def is_scaled(precision: str, settings: Mapping[str, Any]) -> bool:
    """Tells whether a run needs a dynamic loss scale, as its gradients are computed or sent in fp16."""
    return precision == "fp16" or bool(settings.get("fp16_allreduce"))


class LossScale:
    """Halves on an overflow, and doubles after a stretch without one. When not `dynamic`, it stays 1."""

    def __init__(self, *, dynamic: bool) -> None:
        self._dynamic = dynamic
        self.value = tf.Variable(_INITIAL_SCALE if dynamic else 1.0, trainable=False)
        self._good_steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    def resume(self, *, was_dynamic: bool) -> None:
        """Resets a restored scale, unless both runs scale. --fp16_allreduce may have been turned on or off."""
        if not (self._dynamic and was_dynamic):
            self.value.assign(_INITIAL_SCALE if self._dynamic else 1.0)
            self._good_steps.assign(0)

    def update(self, finite: tf.Tensor) -> None:
        if self._dynamic:
            good_steps = tf.where(finite, self._good_steps + 1, 0)
            grown = tf.where(good_steps >= _GROWTH_INTERVAL, self.value * 2, self.value)
            self.value.assign(tf.where(finite, grown, tf.maximum(self.value / 2, 1.0)))
            self._good_steps.assign(good_steps % _GROWTH_INTERVAL)

    def state(self) -> list[Weight]:
        return [Weight("loss_scale.value", self.value), Weight("loss_scale.good_steps", self._good_steps)]
