"""The usual Horovod SQuAD step: the stock model, with every window padded in full."""

import numpy as np
import tensorflow as tf

from benchmarks.speed.ours import OnTensorFlow
from benchmarks.speed.workload import Turn, padded_inputs, window_cache
from squad_job.config import Config
from squad_job.training.optimizer import keras_adamw
from squad_job.training.workbench import Workbench


class Training(OnTensorFlow):
    def __init__(self, config: Config, key: str, *, xla: bool) -> None:
        self._model = Workbench(config).load_model()
        self._windows, self._width = window_cache(config).open(key), config.max_seq_length
        self._optimizer = keras_adamw(weight_decay=0.0, learning_rate=3e-5)
        self._gradients = tf.function(self._loss_and_gradients, jit_compile=True) if xla else self._loss_and_gradients
        self._step = tf.function(self._update)

    def warm_up(self, turns: list[Turn]) -> None:
        self.train(turns[0])

    def train(self, turn: Turn) -> None:
        for chosen in turn.shuffled:
            self._train_on(chosen)

    def _train_on(self, chosen: np.ndarray) -> float:
        rows = self._windows.rows[chosen]
        return float(self._step(padded_inputs(self._windows, chosen, self._width), rows["start"], rows["end"]))

    def _update(self, inputs: dict[str, tf.Tensor], starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        loss, gradients = self._gradients(inputs, starts, ends)
        self._optimizer.apply_gradients(zip(gradients, self._model.trainable_variables, strict=True))
        return loss

    def _loss_and_gradients(self, inputs: dict[str, tf.Tensor], starts: tf.Tensor, ends: tf.Tensor) -> tuple:
        cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
        with tf.GradientTape() as tape:
            outputs = self._model(**inputs, training=True)
            loss = tf.reduce_mean(cross_entropy(starts, outputs.start_logits) + cross_entropy(ends, outputs.end_logits))
            loss /= 2
        return loss, tf.clip_by_global_norm(tape.gradient(loss, self._model.trainable_variables), 1.0)[0]
