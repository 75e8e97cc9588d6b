"""The loss and the metrics over tags: whether a token lies in an answer and, if it does, whether it begins one."""

import tensorflow as tf

from squad_job.data.windows import NO_LABEL, Batch
from squad_job.model.kernels.operands import to_fp32
from squad_job.tasks.extractive.loss import SpanObjective
from squad_job.tasks.multi_span.windows import INSIDE


def tag_losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:
    """The cross-entropy of a token's tags, as a mean over the window's context. No token competes with another."""
    asked = batch.soft_labels != NO_LABEL
    losses = tf.where(asked, tf.math.softplus(logits * (1 - 2 * batch.soft_labels)), 0.0)
    return tf.math.divide_no_nan(tf.reduce_sum(losses, [1, 2]), _count(asked[:, INSIDE]))


class TagObjective(SpanObjective):
    def _metrics(self, logits: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, ...]:
        """At a probability of one half. A window with nothing to find, and nothing found, has full marks."""
        asked, true = batch.soft_labels != NO_LABEL, batch.soft_labels > 0
        given = asked & (logits > 0)
        mistakes = _count(tf.reduce_any(given != true, 1))
        acc = 1 - tf.math.divide_no_nan(mistakes, _count(asked[:, INSIDE]))
        hits, is_empty = _count((given & true)[:, INSIDE]), to_fp32(_count((given | true)[:, INSIDE]) == 0)
        shares = (tf.math.divide_no_nan(hits, _count(each[:, INSIDE])) + is_empty for each in (given, true))
        return acc, to_fp32(mistakes == 0), *shares


def _count(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(to_fp32(flags), -1)
