"""Puts the extractive task together from its windows, its loss and its decoding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from squad_job.config.groups import EVALUATION_TAGS, VALIDATION_TAGS
from squad_job.data.examples import Example
from squad_job.data.reading.reader import Labels
from squad_job.data.shapes import Grids
from squad_job.data.windows import Batcher, Windows
from squad_job.errors import InputError
from squad_job.evaluation.results import Results
from squad_job.tasks.base import Inference, Task
from squad_job.tasks.extractive.decoding import Limits, SpanResults, decode
from squad_job.tasks.extractive.windows import SpanWindowing, training_advice, window_warnings

if TYPE_CHECKING:
    from squad_job.model.kernels.execution import Execution
    from squad_job.model.weights import Model
    from squad_job.tasks.extractive.loss import SpanObjective


class Extractive(Task):
    name = family = "extractive"
    labels = Labels.TRAINING
    tags = EVALUATION_TAGS + VALIDATION_TAGS
    pipeline_tag = "question-answering"
    must_be_allowed_no_answer = True
    auto_class = "AutoModelForQuestionAnswering"
    batcher_class: ClassVar[type[Batcher]] = Batcher

    def _require_workable(self) -> None:
        _ = self.source.encoder.frame  # Refuses a tokenizer with no CLS token.
        if self.settings.span_threshold is not None and not self.settings.multi_span:
            raise InputError("--span_threshold does nothing without --multi_span. Give that too, or drop it.")

    @property
    def windowing(self) -> SpanWindowing:
        return SpanWindowing(self.source.encoder, self.settings)

    def advice_on(self, windows: Windows) -> Iterator[str]:
        return window_warnings(windows, self.settings)

    def advice_on_training(self, examples: Sequence[Example], windows: Windows) -> Iterator[str]:
        yield from self.advice_on(windows)
        yield from training_advice(examples, windows, self.settings)

    def blind_loss(self, windows: Windows) -> float:
        return float(np.log(windows.lengths).mean())

    def batcher(self, execution: Execution, windows: Windows, batch_size: int, grids: Grids | None) -> Batcher:
        return span_batcher(execution, windows, batch_size, grids, self.batcher_class)

    def objective(self, model: Model, execution: Execution, *, gradients: bool = True) -> SpanObjective:
        from squad_job.model.forward import Forward
        from squad_job.tasks.extractive.loss import SpanObjective, loss_from

        return SpanObjective(Forward(model, execution, gradients=gradients), loss_from(self.compute_loss))

    def inference(self, model: Model, execution: Execution) -> Inference:
        from squad_job.tasks.extractive.loss import span_inference

        objective = self.objective(model, execution, gradients=False)
        return span_inference(objective, execution, partial(self.evaluation_batcher, execution))

    def results(self, examples: Sequence[Example], windows: Windows, outputs: list[Any]) -> Results:
        limits = Limits.of(self.settings)
        return SpanResults(
            examples=examples,
            predictions=decode(examples, windows, outputs, limits),
            allow_null=limits.allow_null,
            threshold=float(self.settings.null_score_diff_threshold),
            language=self.settings.language,
            compute_metrics=self.compute_metrics,
        )


def span_batcher(
    execution: Execution, windows: Windows, batch_size: int, grids: Grids | None, kind: type[Batcher] = Batcher
) -> Batcher:
    return kind(windows, execution.batching, batch_size, execution.max_length, grids, execution.lanes)


TASK = Extractive
