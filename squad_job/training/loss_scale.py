"""The dynamic loss scale that keeps small fp16 gradients from becoming zero."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from squad_job.model.weights import Weight

_INITIAL = 2.0**15
_GROWTH_INTERVAL = 2000


def is_scaled(precision: str, settings: Mapping[str, Any]) -> bool:
    return precision == "fp16" or bool(settings.get("fp16_allreduce"))


class LossScale:
    """Halves on an overflow, and doubles after a stretch without one. When not `dynamic`, it stays 1."""

    def __init__(self, *, dynamic: bool) -> None:
        self._dynamic = dynamic
        self.value = tf.Variable(_INITIAL if dynamic else 1.0, trainable=False)
        self._good_steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    def resume(self, *, was_dynamic: bool) -> None:
        """After a checkpoint's state is restored, which may be from before --fp16_allreduce was turned on or off."""
        if not (self._dynamic and was_dynamic):
            self.value.assign(_INITIAL if self._dynamic else 1.0)
            self._good_steps.assign(0)

    def update(self, finite: tf.Tensor) -> None:
        if self._dynamic:
            good_steps = tf.where(finite, self._good_steps + 1, 0)
            grown = tf.where(good_steps >= _GROWTH_INTERVAL, self.value * 2, self.value)
            self.value.assign(tf.where(finite, grown, tf.maximum(self.value / 2, 1.0)))
            self._good_steps.assign(good_steps % _GROWTH_INTERVAL)

    def state(self) -> list[Weight]:
        return [Weight("loss_scale.value", self.value), Weight("loss_scale.good_steps", self._good_steps)]
