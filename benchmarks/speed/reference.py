"""The usual Horovod SQuAD step: the stock model, with every window padded in full."""

from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.speed.ours import OnTensorFlow
from benchmarks.speed.workload import Turn, padded_inputs, window_cache
from squad_job.config import Config
from squad_job.job import load_model


def usual_adamw(**options: Any) -> Any:
    """Addons' on TensorFlow 2.15, and Keras's on later ones."""
    if not tf.__version__.startswith("2.15."):
        return tf.keras.optimizers.AdamW(**options, jit_compile=False)
    import tensorflow_addons as tfa

    return tfa.optimizers.AdamW(**options)


class Training(OnTensorFlow):
    def __init__(self, config: Config, key: str, *, xla: bool, model: Any = None, all_dense: bool = False) -> None:
        self._all_dense = all_dense
        self._model = model or load_model(config.model_name_or_path)[0]
        self._windows, self._width = window_cache(config).open(key), config.max_seq_length
        self._optimizer = usual_adamw(weight_decay=0.0, learning_rate=3e-5)
        self._gradients = tf.function(self._loss_and_gradients, jit_compile=True) if xla else self._loss_and_gradients
        self._step = tf.function(self.update)

    def warm_up(self, turns: list[Turn]) -> None:
        self.train(turns[0])

    def train(self, turn: Turn) -> None:
        for chosen in turn.shuffled:
            float(self._step(*self.inputs_for(chosen)))

    def inputs_for(self, chosen: np.ndarray) -> tuple[Any, ...]:
        rows = self._windows.rows[chosen]
        return padded_inputs(self._windows, chosen, self._width), rows["start"], rows["end"]

    def update(self, inputs: dict[str, tf.Tensor], starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        loss, gradients = self._gradients(inputs, starts, ends)
        if self._all_dense:  # Inside XLA, the optimizer's search for an embedding's repeated rows is a serial loop.
            gradients = list(map(tf.convert_to_tensor, gradients))
        self._optimizer.apply_gradients(zip(gradients, self._model.trainable_variables, strict=True))
        return loss

    def _loss_and_gradients(self, inputs: dict[str, tf.Tensor], starts: tf.Tensor, ends: tf.Tensor) -> tuple:
        cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
        with tf.GradientTape() as tape:
            outputs = self._model(**inputs, training=True)
            start_logits, end_logits = (tf.cast(outputs[f"{end}_logits"], tf.float32) for end in ("start", "end"))
            loss = tf.reduce_mean(cross_entropy(starts, start_logits) + cross_entropy(ends, end_logits)) / 2
        return loss, tf.clip_by_global_norm(tape.gradient(loss, self._model.trainable_variables), 1.0)[0]
