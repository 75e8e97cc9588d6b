"""The results of a model that points at one span, with the threshold for "no answer"."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from squad_job.evaluation.calibration import Calibration
from squad_job.evaluation.results import Results
from squad_job.evaluation.scoring import Score, best_thresholds, threshold_curve
from squad_job.runtime.files import write_json


@dataclass(frozen=True, kw_only=True)
class SpanResults(Results):
    task = "extractive"
    candidate_fields = ("text", "start", "end", "start_logit", "end_logit", "probability")

    def new_calibration(self, model: str, data: str) -> Calibration | None:
        found = super().new_calibration(model, data)
        return replace(found, null_threshold=self._fit_threshold(self._unseen)) if found and self.allow_null else found

    def _task_scores(self) -> dict[str, float]:
        return best_thresholds(self._null_curve) if self.allow_null else {}

    def _write_details(self, folder: Path, prefix: str) -> None:
        if self.allow_null:
            odds = {each.id: own.null_odds for each, own in zip(self.examples, self.predictions, strict=True)}
            write_json(folder / f"{prefix}_null_odds.json", odds)

    def _fit_threshold(self, numbers: Sequence[int]) -> float:
        return best_thresholds(self._curve_of(numbers))["best_f1_thresh"]

    @cached_property
    def _null_curve(self) -> list[tuple[float, Score]]:
        return self._curve_of(range(len(self.examples))) if self.allow_null else []

    def _curve_of(self, numbers: Sequence[int]) -> list[tuple[float, Score]]:
        """Scores each question's best span, so that the curve covers thresholds on both sides of the one in use."""
        spans = {self.examples[n].id: self.predictions[n].best_span.text for n in numbers}
        odds = {self.examples[n].id: self.predictions[n].null_odds for n in numbers}
        return threshold_curve([self.examples[n] for n in numbers], spans, odds, self.rules)
