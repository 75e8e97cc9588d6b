"""Addons' AdamW, with a rate that the step sets and a decay that follows it."""

import warnings
from collections.abc import Sequence

import tensorflow as tf

from squad_job.model.weights import Weight

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Its end-of-life notice.
    import tensorflow_addons as tfa

keras_adamw = tfa.optimizers.AdamW


class AdamW:
    def __init__(
        self, weights: Sequence[Weight], *, weight_decay: float, beta1: float, beta2: float, epsilon: float
    ) -> None:
        self._weights = weights
        self._rate = tf.Variable(0.0, trainable=False)
        # Biases and LayerNorm's weights are the vectors.
        self._decayed = [weight.variable for weight in weights if weight_decay and weight.variable.shape.rank > 1]
        self._adam = tfa.optimizers.AdamW(
            learning_rate=self._rate.read_value,
            # Addons subtracts `decay * weight` as it is, so 0.01 would wipe the weights.
            weight_decay=lambda: self._rate * weight_decay,
            beta_1=beta1,
            beta_2=beta2,
            epsilon=epsilon,
            exclude_from_weight_decay=[".*"],  # Unless `decay_var_list` names it.
        )
        self._adam._create_all_weights([weight.variable for weight in weights])

    def apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        self._rate.assign(rate)
        pairs = zip(gradients, (weight.variable for weight in self._weights), strict=True)
        self._adam.apply_gradients(pairs, decay_var_list=self._decayed)

    def state(self) -> list[Weight]:
        """Each slot has its weight's name and layout."""
        slots = [
            weight.companion(f"adam.{slot}", self._adam.get_slot(weight.variable, slot))
            for weight in self._weights
            for slot in ("m", "v")
        ]
        return [*slots, Weight.plain("adam.updates", self._adam.iterations)]
