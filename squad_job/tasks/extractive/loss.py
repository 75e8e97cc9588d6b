"""Computes the loss and the metrics over start and end positions, for training and for held-out batches."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from squad_job.data.windows import NO_LABEL, Batch, Batcher, Windows
from squad_job.errors import InputError
from squad_job.model.forward import BATCH_SPEC, Forward
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.positions import MASKED
from squad_job.tasks.base import Inference, Measured, Outcome

# Maps logits [windows, 2, length] and their batch to losses [windows].
Loss = Callable[[tf.Tensor, Batch], tf.Tensor]
METRIC_NAMES = ("acc", "exact", "f1", "precision", "recall")


@dataclass(frozen=True)
class SpanObjective:
    forward: Forward
    loss: Loss
    spec = BATCH_SPEC
    metric_names = METRIC_NAMES

    def __call__(self, batch: Batch, dropout: Dropout) -> Measured:
        """Runs the model on a training batch, and returns the summed loss, with the totals for its metrics."""
        logits = self.forward(batch, dropout)
        losses = self.loss(logits, batch)
        is_real = batch.lengths > 0  # and not padding. Unlabelled windows count too, as distillation gives them a loss.
        return Measured(tf.reduce_sum(losses), self.totals(logits, losses, batch, in_loss=is_real))

    def totals(self, logits: tf.Tensor, losses: tf.Tensor, batch: Batch, *, in_loss: tf.Tensor) -> tf.Tensor:
        """Returns [loss sum, windows in the loss, labelled windows, *metric sums], to be added up over batches."""
        acc, exact, precision, recall = self._metrics(logits, batch)
        f1 = tf.math.divide_no_nan(2 * precision * recall, precision + recall)
        metrics = tf.where(
            batch.starts != NO_LABEL, tf.stack([tf.ones_like(f1), acc, exact, f1, precision, recall]), 0.0
        )
        return tf.reduce_sum(
            tf.concat([tf.where(in_loss, tf.stack([losses, tf.ones_like(losses)]), 0.0), metrics], 0), 1
        )

    def _metrics(self, logits: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, ...]:
        """Returns each window's accuracy, exact match, precision and recall."""
        start, end = tf.unstack(tf.cast(tf.argmax(logits, -1), tf.float32), 2, axis=1)
        true_start, true_end = tf.cast(batch.starts, tf.float32), tf.cast(batch.ends, tf.float32)
        start_hit, end_hit = tf.cast(start == true_start, tf.float32), tf.cast(end == true_end, tf.float32)
        overlap = tf.nn.relu(tf.minimum(end, true_end) - tf.maximum(start, true_start) + 1)
        precision, recall = overlap / tf.maximum(end - start + 1, 1), overlap / (true_end - true_start + 1)
        return (start_hit + end_hit) / 2, start_hit * end_hit, precision, recall


def window_losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:
    """Averages each window's start and end cross-entropies. A window with no label gets 0."""
    picked = tf.one_hot(tf.stack([batch.starts, batch.ends], 1), logits.shape[-1]) * tf.nn.log_softmax(logits)
    return tf.where(batch.starts != NO_LABEL, -0.5 * tf.reduce_sum(picked, [1, 2]), 0.0)


def loss_from(compute_loss: Callable[..., tf.Tensor] | None) -> Loss:
    """Adapts a caller's `compute_loss`, or returns the default loss if there is none."""
    if compute_loss is None:
        return window_losses

    def own_losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:
        labelled = batch.starts != NO_LABEL
        # Static shapes need padding windows, which the caller's function sees as windows of one token.
        safe = tf.where(labelled[:, None, None], logits, tf.one_hot(0, logits.shape[-1], 0.0, MASKED))
        losses = compute_loss(safe[:, 0], safe[:, 1], tf.maximum(batch.starts, 0), tf.maximum(batch.ends, 0))
        if tf.convert_to_tensor(losses).shape.rank != 1:
            raise InputError(
                "compute_loss must return one loss for each window, of shape [windows], and not their mean. The job "
                "averages them over all ranks."
            )
        return tf.where(labelled, tf.cast(losses, tf.float32), 0.0)

    return own_losses


def span_inference(
    objective: SpanObjective, execution: Execution, batcher: Callable[[Windows, int], Batcher]
) -> Inference:
    """Builds the forward pass for held-out batches. Each window's output is its logits, [2, length]."""

    def infer(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        logits = objective.forward(batch, Dropout())
        return logits, objective.totals(logits, objective.loss(logits, batch), batch, in_loss=batch.starts != NO_LABEL)

    program = execution.program(infer, "evaluation", [BATCH_SPEC])

    def run(batch: Batch) -> Outcome:
        logits, totals = program(*execution.stage(batch))
        rows = [row[:, :length].copy() for row, length in zip(logits.numpy(), batch.lengths, strict=True) if length]
        return Outcome(rows, totals.numpy(), all(np.isfinite(row).all() for row in rows))

    return Inference(batcher, run, run, objective.metric_names, program)
