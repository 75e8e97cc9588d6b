"""The task whose answers are spans of the context."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.config import EVALUATION_TAGS, VALIDATION_TAGS, Config
from squad_job.data.batches import Batch, Batcher
from squad_job.data.examples import Example
from squad_job.data.reader import Labels
from squad_job.data.shapes import Grids
from squad_job.data.windows import NO_LABEL, SpanWindowing, Windows, WindowSettings, window_warnings
from squad_job.evaluation.decoding import decode
from squad_job.evaluation.results import SpanResults
from squad_job.model.dropout import Dropout
from squad_job.model.forward import BATCH_SPEC, Forward
from squad_job.tasks.span_objective import METRIC_NAMES, Loss, SpanObjective, loss_from, span_totals
from squad_job.training.execution import Execution
from squad_job.training.task import Inference, Outcome, Task


class Extractive(Task):
    name = "extractive"
    labels = Labels.TRAINING
    tags = EVALUATION_TAGS + VALIDATION_TAGS
    pipeline_tag = "question-answering"
    must_be_allowed_no_answer = True
    auto_class = "AutoModelForQuestionAnswering"

    def require_workable(self, config: Config) -> None:
        _ = self._encoder.frame  # Refuses a tokenizer with no CLS token.

    def windowing(self, config: Config) -> SpanWindowing:
        return SpanWindowing(self._encoder, WindowSettings.of(config))

    def advice_on(self, windows: Windows, config: Config) -> Iterator[str]:
        return window_warnings(windows, config)

    def changes_since_1_0(self, windows: Windows) -> Iterator[str]:
        if count := len(windows.with_further_answer):
            yield f"{count} windows that hold a further answer of a question were taught 'no answer', and now get it"

    def blind_loss(self, windows: Windows) -> float:
        return float(np.log(windows.lengths).mean())

    def batcher(self, execution: Execution, windows: Windows, batch_size: int, grids: Grids | None) -> Batcher:
        return span_batcher(execution, windows, batch_size, grids)

    def objective(self, model: Any, execution: Execution) -> SpanObjective:
        return SpanObjective(span_forward(execution, model, gradients=True), loss_from(self._parts.compute_loss))

    def inference(self, model: Any, execution: Execution, config: Config) -> Inference:
        return span_inference(model, execution, loss_from(self._parts.compute_loss))

    def results(self, examples: Sequence[Example], windows: Windows, outputs: list[Any], config: Config) -> SpanResults:
        allow_null = bool(config.version_2_with_negative)
        limits = {"n_best_size": config.n_best_size, "max_answer_length": config.max_answer_length}
        return SpanResults(
            examples=examples,
            predictions=decode(examples, windows, outputs, allow_null=allow_null, **limits),
            allow_null=allow_null,
            threshold=float(config.null_score_diff_threshold),
            language=config.language,
            compute_metrics=self._parts.compute_metrics,
        )


def span_batcher(execution: Execution, windows: Windows, batch_size: int, grids: Grids | None) -> Batcher:
    return Batcher(windows, execution.batching, batch_size, execution.max_length, grids, execution.lanes)


def span_forward(execution: Execution, model: Any, *, gradients: bool) -> Forward:
    batching, kernels, length = execution.batching, execution.kernels, execution.max_length
    return Forward(model, batching=batching, kernels=kernels, max_length=length, gradients=gradients)


def span_inference(model: Any, execution: Execution, loss: Loss) -> Inference:
    """Each window's output is its logits, [2, length]."""
    forward = span_forward(execution, model, gradients=False)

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


TASK = Extractive
