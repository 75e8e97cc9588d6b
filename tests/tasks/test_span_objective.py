import math

import numpy as np
import pytest
import tensorflow as tf

from squad_job.data.windows import Batch
from squad_job.tasks.base import means
from squad_job.tasks.extractive.loss import METRIC_NAMES, SpanObjective, window_losses


def test_span_metrics_worked_by_hand():
    predicted = np.array([[2, 5], [2, 3], [6, 1], [0, 0]])
    true = np.array([[2, 5], [2, 5], [2, 5], [-1, -1]], np.int32)
    batch = Batch(*[None] * 5, tf.constant([8, 8, 8, 0]), true[:, 0], true[:, 1])
    logits = tf.one_hot(predicted, 8) * math.log(3)  # The chosen position gets 3/10, and each other 1/10.
    expected = {
        "val_loss": (-3 * math.log(0.3) - 3 * math.log(0.1)) / 6,
        "val_acc": (1 + 0.5 + 0) / 3,
        "val_exact": 1 / 3,
        "val_precision": (1 + 1 + 0) / 3,
        "val_recall": (1 + 0.5 + 0) / 3,
        "val_f1": (1 + 2 / 3 + 0) / 3,
    }
    totals = SpanObjective(None, window_losses).totals(
        logits, window_losses(logits, batch), batch, in_loss=batch.lengths > 0
    )
    assert means(totals.numpy(), METRIC_NAMES, "val") == pytest.approx(expected)
