"""Puts the multi-span task together. The usual head's two logits serve as each token's tags."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from squad_job.config.groups import SPAN_SET_TAGS
from squad_job.data.examples import Example
from squad_job.data.reading.reader import Labels
from squad_job.errors import InputError
from squad_job.model.source import Source
from squad_job.tasks.extractive.decoding import Limits
from squad_job.tasks.extractive.task import Extractive
from squad_job.tasks.multi_span.decoding import decode_sets
from squad_job.tasks.multi_span.results import SpanSetResults
from squad_job.tasks.multi_span.windows import TagBatcher, TagWindowing, tagged_window_warnings

if TYPE_CHECKING:
    from squad_job.model.kernels.execution import Execution
    from squad_job.model.weights import Model
    from squad_job.tasks.extractive.loss import SpanObjective

# The usual limits suit one short answer, and would cut a list of long clauses.
_ANSWER_SETTINGS = {"n_best_size": 100, "max_answer_length": 2000, "null_score_diff_threshold": 0}
_FIRST_LOGITS = [-0.5, -3.0]  # One token in 20 lies in an answer, and an answer has about 3.


class MultiSpan(Extractive):
    name = "multi-span"
    labels = Labels.EVERY_SPAN
    tags = Extractive.tags + SPAN_SET_TAGS
    batcher_class = TagBatcher

    @classmethod
    def default_settings(cls, source: Source) -> dict[str, Any]:
        return {} if source.trained_with.get("multi_span") else _ANSWER_SETTINGS

    def _require_workable(self) -> None:
        super()._require_workable()
        if self.compute_loss:
            raise InputError("compute_loss takes one start and one end, so it cannot serve --multi_span. Drop one.")
        if self.settings.null_score_diff_threshold:
            raise InputError(
                "--null_score_diff_threshold is for single answers. With --multi_span, use --span_threshold."
            )

    @property
    def windowing(self) -> TagWindowing:
        return TagWindowing(self.source.encoder, self.settings)

    def advice_on(self, windows: Any) -> Iterator[str]:
        return tagged_window_warnings(windows, self.settings)

    def blind_loss(self, windows: Any) -> float:
        return math.log(2)

    def start_head(self, model: Model) -> None:
        """Sets a new head's bias to the prior. From 0, it takes hundreds of steps to learn that answers are rare."""
        for weight in filter(model.is_in_head, model.weights):
            if weight.variable.shape == [2] and not weight.variable.numpy().any():
                weight.variable.assign(_FIRST_LOGITS)

    def objective(self, model: Model, execution: Execution, *, gradients: bool = True) -> SpanObjective:
        from squad_job.tasks.multi_span.loss import TagObjective, tag_losses

        return TagObjective(super().objective(model, execution, gradients=gradients).forward, tag_losses)

    def results(self, examples: Sequence[Example], windows: Any, outputs: list[Any]) -> SpanSetResults:
        limits = Limits.of(self.settings)
        return SpanSetResults(
            examples=examples,
            predictions=decode_sets(examples, windows, outputs, limits),
            allow_null=limits.allow_null,
            asked_threshold=self.settings.span_threshold,
            language=self.settings.language,
            compute_metrics=self.compute_metrics,
        )


TASK = MultiSpan
