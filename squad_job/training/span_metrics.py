"""The loss and the span metrics over token positions, as sums that ranks and steps can add up."""

from collections.abc import Sequence

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.data.windows import NO_LABEL

NAMES = ("loss", "acc", "exact", "f1", "precision", "recall")
TOTALS = len(NAMES) + 1  # and last, the count of windows


def window_losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:  # [windows, 2, length] -> [windows]
    """The mean of the start and end cross-entropies. A window with no label has none."""
    picked = tf.one_hot(tf.stack([batch.starts, batch.ends], 1), logits.shape[-1]) * tf.nn.log_softmax(logits)
    return tf.where(batch.starts != NO_LABEL, -0.5 * tf.reduce_sum(picked, [1, 2]), 0.0)


def span_totals(logits: tf.Tensor, losses: tf.Tensor, batch: Batch) -> tf.Tensor:  # [TOTALS]
    start, end = tf.unstack(tf.cast(tf.argmax(logits, -1), tf.float32), 2, axis=1)
    true_start, true_end = tf.cast(batch.starts, tf.float32), tf.cast(batch.ends, tf.float32)
    start_hit, end_hit = tf.cast(start == true_start, tf.float32), tf.cast(end == true_end, tf.float32)
    overlap = tf.nn.relu(tf.minimum(end, true_end) - tf.maximum(start, true_start) + 1)
    precision, recall = overlap / tf.maximum(end - start + 1, 1), overlap / (true_end - true_start + 1)
    f1 = tf.math.divide_no_nan(2 * precision * recall, precision + recall)
    columns = [losses, (start_hit + end_hit) / 2, start_hit * end_hit, f1, precision, recall, tf.ones_like(losses)]
    return tf.reduce_sum(tf.where(batch.starts != NO_LABEL, tf.stack(columns), 0.0), 1)


def means(totals: Sequence[float], prefix: str) -> dict[str, float]:
    *sums, windows = totals
    return {f"{prefix}_{name}": float(total / windows) for name, total in zip(NAMES, sums, strict=True) if windows}
