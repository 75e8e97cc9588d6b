"""The graph that gives a held-out batch's start and end logits, with its loss and metrics."""

import numpy as np
import tensorflow as tf

from squad_job.data.batches import Batch, Batcher
from squad_job.data.windows import NO_LABEL, Windows
from squad_job.model.forward import BATCH_SPEC, Forward
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.weights import Model
from squad_job.tasks.base import Inference, Outcome
from squad_job.tasks.extractive import span_batcher
from squad_job.tasks.span_objective import METRIC_NAMES, Loss, span_totals


def span_inference(model: Model, execution: Execution, loss: Loss) -> Inference:
    """Each window's output is its logits, [2, length]."""
    forward = Forward(model, execution, gradients=False)

    def infer(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        logits = forward(batch, Dropout())
        return logits, span_totals(logits, loss(logits, batch), batch, in_loss=batch.starts != NO_LABEL)

    traced = execution.traced(execution.compiled(infer, "evaluation"), [BATCH_SPEC])

    def run(batch: Batch) -> Outcome:
        logits, totals = traced(batch)
        rows = [row[:, :length].copy() for row, length in zip(logits.numpy(), batch.lengths, strict=True) if length]
        return Outcome(rows, totals.numpy(), all(np.isfinite(row).all() for row in rows))

    def batcher(windows: Windows, batch_size: int) -> Batcher:
        return span_batcher(execution, windows, batch_size, execution.evaluation_grids(batch_size))

    return Inference(batcher, run, run, METRIC_NAMES, traced)
