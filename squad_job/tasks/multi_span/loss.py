"""Computes the loss and the metrics over two binary tags: whether a token is in an answer, and if it begins one."""

import tensorflow as tf

from squad_job.data.windows import NO_LABEL, Batch
from squad_job.model.kernels.operands import to_fp32
from squad_job.tasks.extractive.loss import SpanObjective
from squad_job.tasks.multi_span.windows import INSIDE


def tag_losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:
    """Returns each window's binary cross-entropy of the tags, averaged over its context tokens."""
    labelled = batch.soft_labels != NO_LABEL
    losses = tf.where(labelled, tf.math.softplus(logits * (1 - 2 * batch.soft_labels)), 0.0)
    return tf.math.divide_no_nan(tf.reduce_sum(losses, [1, 2]), _count(labelled[:, INSIDE]))


class TagObjective(SpanObjective):
    def _metrics(self, logits: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, ...]:
        """Scores the tags at a threshold of 0.5. A window with no true and no predicted answer scores 1."""
        labelled, true = batch.soft_labels != NO_LABEL, batch.soft_labels > 0
        predicted = labelled & (logits > 0)
        mistakes = _count(tf.reduce_any(predicted != true, 1))
        acc = 1 - tf.math.divide_no_nan(mistakes, _count(labelled[:, INSIDE]))
        hits, is_empty = _count((predicted & true)[:, INSIDE]), to_fp32(_count((predicted | true)[:, INSIDE]) == 0)
        shares = (tf.math.divide_no_nan(hits, _count(each[:, INSIDE])) + is_empty for each in (predicted, true))
        return acc, to_fp32(mistakes == 0), *shares


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(to_fp32(flags), -1)
