"""One set's predictions, with its scores and the files that hold them."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from squad_job.data.examples import Example
from squad_job.errors import InputError, JobError
from squad_job.evaluation.decoding import Answer, Prediction
from squad_job.evaluation.report import NEVER_ANSWERING, Marked, render_report
from squad_job.evaluation.scoring import (
    Marks,
    Rules,
    best_thresholds,
    f1_of_never_answering,
    mark,
    score,
    threshold_curve,
)
from squad_job.runtime.files import write_json, write_json_lines, write_text

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Results(ABC):
    examples: Sequence[Example]
    allow_null: bool
    language: str = "squad"
    compute_metrics: Callable[[Sequence[Example], list[dict[str, Any]]], dict[str, float]] | None = None
    caveats: Sequence[str] = ()  # those known before the model ran, which the log has already given

    @property
    @abstractmethod
    def answers(self) -> list[Answer]: ...

    @abstractmethod
    def _task_scores(self) -> dict[str, float]:
        """Beside EM and F1."""

    @abstractmethod
    def _write_details(self, folder: Path, prefix: str) -> None:
        """Beside the answers' texts."""

    def _threshold_chart(self) -> tuple[list[tuple[float, Marks]], float]:
        return [], 0

    @cached_property
    def texts(self) -> dict[str, str]:
        return {example.id: answer.text for example, answer in zip(self.examples, self.answers, strict=True)}

    @cached_property
    def rules(self) -> Rules:
        return Rules.of(self.examples, self.allow_null, self.language)

    @cached_property
    def scores(self) -> dict[str, float]:
        return score(self.examples, self.texts, self.rules) | self._task_scores() | self.own_scores

    @cached_property
    def own_scores(self) -> dict[str, float]:
        """From a caller's `compute_metrics`."""
        try:
            found = self.compute_metrics(self.examples, self.summaries()) if self.compute_metrics else {}
        except Exception as error:  # As a JobError, it reaches the other ranks.
            raise JobError(f"compute_metrics failed:\n{traceback.format_exc()}") from error
        try:
            return {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError):
            raise InputError(f"compute_metrics returned {found!r:.80}. Return a dict from names to numbers.") from None

    @cached_property
    def f1_of_never_answering(self) -> float | None:
        return f1_of_never_answering(self.examples, self.rules)

    @property
    def is_no_better_than_never_answering(self) -> bool:
        return self.f1_of_never_answering is not None and self.scores["f1"] <= self.f1_of_never_answering

    @property
    def against_never_answering(self) -> str:
        ours, baseline = f"{self.scores['f1']:.1f}", f"{self.f1_of_never_answering:.1f}"
        if self.is_no_better_than_never_answering:
            return f"F1 is {ours}, which is no better than never answering ({baseline})."
        return f"F1 is {ours}, and never answering would score {baseline}."

    @property
    def warnings(self) -> list[str]:
        return [*self.caveats, *([self.against_never_answering] if self.is_no_better_than_never_answering else [])]

    def summaries(self) -> list[dict[str, Any]]:
        return [
            {"id": example.id} | answer.summary() for example, answer in zip(self.examples, self.answers, strict=True)
        ]

    def marked_answers(self) -> list[dict[str, Any]]:
        return [
            {
                "id": example.id,
                "question": example.question,
                "answer": self.texts[example.id],
                "truths": list(dict.fromkeys(truth.text for truth in example.answers)),
                "f1": mark(example, self.texts[example.id], self.rules).f1,
            }
            for example in self.examples
        ]

    def write_predictions(self, folder: Path, prefix: str) -> None:
        write_json(folder / f"{prefix}_predictions.json", self.texts)
        self._write_details(folder, prefix)

    def write(self, folder: Path, prefix: str) -> None:
        self.write_predictions(folder, prefix)
        write_json(folder / f"{prefix}_results.json", self.scores)
        pairs = zip(self.examples, self.answers, strict=True)
        marked = [Marked.of(example, answer, self.rules) for example, answer in pairs]
        baseline = {} if self.f1_of_never_answering is None else {NEVER_ANSWERING: self.f1_of_never_answering}
        page = render_report(marked, self.scores | baseline, *self._threshold_chart(), warnings=self.warnings)
        write_text(folder / f"{prefix}_report.html", page)

    def write_answers(self, path: Path) -> None:
        pairs = zip(self.examples, self.answers, strict=True)
        rows = ({"id": example.id, "question": example.question} | answer.summary() for example, answer in pairs)
        write_json_lines(path, rows)


@dataclass(frozen=True, kw_only=True)
class SpanResults(Results):
    predictions: Sequence[Prediction]
    threshold: float

    @cached_property
    def answers(self) -> list[Answer]:
        return [prediction.answer(self.threshold) for prediction in self.predictions]

    def _task_scores(self) -> dict[str, float]:
        return best_thresholds(self._curve) if self.allow_null else {}

    def _write_details(self, folder: Path, prefix: str) -> None:
        n_best = {id_: [asdict(answer) for answer in prediction.n_best] for id_, prediction in self._by_id.items()}
        write_json(folder / f"{prefix}_nbest_predictions.json", n_best)
        if self.allow_null:
            write_json(folder / f"{prefix}_null_odds.json", self._null_odds)

    def _threshold_chart(self) -> tuple[list[tuple[float, Marks]], float]:
        return self._curve if self.allow_null else [], self.threshold

    @cached_property
    def _null_odds(self) -> dict[str, float]:
        return {id_: prediction.null_odds for id_, prediction in self._by_id.items()}

    @cached_property
    def _curve(self) -> list[tuple[float, Marks]]:
        """From each question's best span, so that it covers thresholds on both sides of the one in use."""
        spans = {id_: prediction.best_span.text for id_, prediction in self._by_id.items()}
        return threshold_curve(self.examples, spans, self._null_odds, self.rules)

    @cached_property
    def _by_id(self) -> dict[str, Prediction]:
        return {example.id: prediction for example, prediction in zip(self.examples, self.predictions, strict=True)}


def combined(by_set: dict[str, dict[str, float]]) -> dict[str, float]:
    """The first set's figures under their own keys, and each named set's as NAME_key."""
    named = {f"{name}_{key}": value for name, each in by_set.items() if name for key, value in each.items()}
    return next(iter(by_set.values())) | named


def warnings_of(by_set: Mapping[str, Results]) -> dict[str, list[str]]:
    return {name: results.warnings for name, results in by_set.items()}


def log_baselines(by_set: Mapping[str, Results]) -> None:
    for name, results in by_set.items():
        if results.f1_of_never_answering is not None:
            level = logging.WARNING if results.is_no_better_than_never_answering else logging.INFO
            log.log(level, "%s%s", f"On {name}, " if name else "", results.against_never_answering)


def write_sets(by_set: Mapping[str, Results], folder: Path) -> None:
    for name, results in by_set.items():
        results.write(folder, f"eval_{name}" if name else "eval")
