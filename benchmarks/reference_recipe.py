"""The usual Horovod SQuAD step, as the peer to measure against: the stock model, with every window padded in full."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa

from squad_job.data.windows import Windows


def make_step(model: Any, windows: Windows, max_length: int) -> Callable[[np.ndarray], float]:
    """Returns a function that trains on the chosen windows and returns the loss."""
    optimizer = tfa.optimizers.AdamW(weight_decay=0.0, learning_rate=3e-5)

    @tf.function
    def step(inputs: dict[str, tf.Tensor], starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            outputs = model(**inputs, training=True)
            cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
            loss = tf.reduce_mean(cross_entropy(starts, outputs.start_logits) + cross_entropy(ends, outputs.end_logits))
            loss /= 2
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_variables), 1.0)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    def train_on(chosen: np.ndarray) -> float:
        ids, types, mask = np.zeros((3, len(chosen), max_length), np.int32)
        for row, (index, length) in enumerate(zip(chosen, windows.lengths[chosen], strict=True)):
            ids[row, :length], types[row, :length] = windows.ids_and_types(index)
            mask[row, :length] = 1
        inputs = {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
        return float(step(inputs, windows.rows["start"][chosen], windows.rows["end"][chosen]))

    return train_on
