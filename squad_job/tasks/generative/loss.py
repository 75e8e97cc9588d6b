"""Computes the cross-entropy and the accuracy over the answers' tokens."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from squad_job.data.prompts import PADDING
from squad_job.model.generator import Generator
from squad_job.model.kernels.dropout import Dropout
from squad_job.tasks.base import Measured


@dataclass(frozen=True)
class TokenObjective:
    generator: Generator
    metric_names = ("acc",)

    @property
    def spec(self) -> Any:
        return self.generator.batch_spec

    def __call__(self, batch: Any, dropout: Dropout) -> Measured:
        logits, targets = self.generator.target_logits(batch, dropout)
        # TensorFlow's sparse cross-entropy has no deterministic kernel for a GPU.
        loss_sum = -tf.reduce_sum(tf.one_hot(targets, logits.shape[-1]) * tf.nn.log_softmax(logits))
        hits = tf.reduce_sum(tf.cast(tf.argmax(logits, -1, tf.int32) == targets, tf.float32))
        count = tf.reduce_sum(tf.cast(targets != PADDING, tf.float32))
        return Measured(loss_sum, tf.stack([loss_sum, count, count, hits]))
