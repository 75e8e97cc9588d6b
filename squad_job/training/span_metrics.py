"""The loss and the span metrics over token positions, as sums that ranks and steps can add up."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.data.windows import NO_LABEL
from squad_job.errors import InputError
from squad_job.model.attention import MASKED

Loss = Callable[[tf.Tensor, Batch], tf.Tensor]
NAMES = ("loss", "acc", "exact", "f1", "precision", "recall")
TOTALS = len(NAMES) + 1  # and last, the count of windows


def window_losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:  # [windows, 2, length] -> [windows]
    """The mean of the start and end cross-entropies. A window with no label has none."""
    picked = tf.one_hot(tf.stack([batch.starts, batch.ends], 1), logits.shape[-1]) * tf.nn.log_softmax(logits)
    return tf.where(batch.starts != NO_LABEL, -0.5 * tf.reduce_sum(picked, [1, 2]), 0.0)


def loss_from(compute_loss: Callable[..., tf.Tensor] | None) -> Loss:
    """The seam for a caller's own loss."""
    if compute_loss is None:
        return window_losses

    def own_losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:
        labelled = batch.starts != NO_LABEL
        # Static shapes need filler windows. They are shown as a window of one token.
        safe = tf.where(labelled[:, None, None], logits, tf.one_hot(0, logits.shape[-1], 0.0, MASKED))
        losses = compute_loss(safe[:, 0], safe[:, 1], tf.maximum(batch.starts, 0), tf.maximum(batch.ends, 0))
        if tf.convert_to_tensor(losses).shape.rank != 1:
            raise InputError(
                "compute_loss must return one loss for each window, of shape [windows], and not their mean. The job "
                "averages them over all ranks."
            )
        return tf.where(labelled, tf.cast(losses, tf.float32), 0.0)

    return own_losses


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
