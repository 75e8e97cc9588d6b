"""The results of a model that gives all of a question's answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from squad_job.data.examples import Span
from squad_job.data.overlap import context_hashes
from squad_job.evaluation.confidence.calibration import Calibration, Evidence
from squad_job.evaluation.confidence.fitting import FEWEST_QUESTIONS
from squad_job.evaluation.confidence.reliability import Reliability
from squad_job.evaluation.languages import normalised
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.evaluation.report.page import Line, ScoredAnswer
from squad_job.evaluation.results import Results
from squad_job.evaluation.scoring import Score
from squad_job.evaluation.span_sets.fitting import (
    UNFITTED_THRESHOLD,
    SpanSetFitting,
    evidence_for_one_of_many,
    fit_threshold,
    spans_given,
)
from squad_job.evaluation.span_sets.scoring import ranking_scores, span_scores


class ScoredAnswerSet(ScoredAnswer):
    """A --multi_span question, whose spans are shown as found, missed or spurious."""

    @property
    def outcome(self) -> str:
        mistakes = (label.lower() for _, label, _ in self.lines if label != "Found")
        return "right" if self.score.exact else " and ".join(mistakes) + " spans"

    @property
    def lines(self) -> list[Line]:
        given = {answer.text: answer.confidence for answer in self.answers if answer.text}
        truths = [truth.text for truth in self.example.answers]
        plain = {text: normalised(text, self.language) for text in (*given, *truths)}
        shared = {plain[text] for text in given} & {plain[text] for text in truths}
        lines: list[Line] = [
            ("predicted true", "Found", {text: given[text] for text in given if plain[text] in shared}),
            ("true", "Missed", {text: None for text in truths if plain[text] not in shared}),
            ("predicted", "Spurious", {text: given[text] for text in given if plain[text] not in shared}),
        ]
        return [line for line in lines if line[2]] or [("predicted true", "Found", {"": None})]

    @property
    def truths_shown(self) -> Sequence[Span]:
        return self.example.answers


@dataclass(frozen=True, kw_only=True)
class SpanSetResults(Results):
    task = "multi-span"
    candidate_fields = ("text", "start", "end", "probability")
    gives_every_answer = True
    scored_as = ScoredAnswerSet

    asked_threshold: float | None = None

    @cached_property
    def threshold_in_use(self) -> float:
        """Returns the user's threshold, or else the model's saved one, or else one that is fitted on the first set."""
        if self.asked_threshold is None and self.calibration and self.calibration.span_threshold is not None:
            return self.calibration.span_threshold
        return (self.first_set or self).fitting.threshold

    def _threshold_fit_contexts(self) -> set[str]:
        if self.asked_threshold is None and self.calibration and self.calibration.span_threshold is not None:
            return self.calibration.contexts_among(self.examples) if self.calibration.is_threshold_fitted else set()
        fitting = (self.first_set or self).fitting
        assert isinstance(fitting, SpanSetFitting)
        return context_hashes(fitting.examples) if fitting.is_threshold_fitted else set()

    def _fit_threshold(self, numbers: Sequence[int]) -> float:
        return fit_threshold(*self._questions(numbers), self.language, allow_null=self.allow_null)

    @cached_property
    def fitting(self) -> SpanSetFitting:
        unseen = self._unseen
        is_fitted = self.asked_threshold is None and len(unseen) >= FEWEST_QUESTIONS
        threshold = self._fit_threshold(unseen) if is_fitted else self.asked_threshold
        threshold = UNFITTED_THRESHOLD if threshold is None else threshold
        return SpanSetFitting(self.task, *self._questions(unseen), self.rules, threshold, self.allow_null, is_fitted)

    def reliability(self, fitted: Calibration | None = None) -> Reliability | None:
        """Evaluates the calibration at its own span threshold, and not at this set's best one."""
        threshold = fitted.span_threshold if fitted and fitted.span_threshold is not None else self.threshold_in_use
        fitting = self.fitting if threshold == self.fitting.threshold else replace(self.fitting, threshold=threshold)
        return fitting.reliability(fitted or self.calibration)

    def _top_at(self, threshold: float, prediction: Prediction, count: int | None) -> list[Answer]:
        """Lists all the spans that reach the threshold, which may be none."""
        spans = spans_given(prediction, threshold, allow_null=self.allow_null)
        return list(filter(self._is_sure_enough, self._with_confidence(spans, prediction)))[:count]

    def pooled(self, by_document: Mapping[str, Prediction]) -> Prediction:
        """Merges the documents' spans by probability, which needs no softmax."""
        spans = [replace(answer, document=name) for name, each in by_document.items() for answer in each.n_best]
        return Prediction(sorted(spans, key=lambda answer: -answer.probability), 0.0)

    @cached_property
    def texts(self) -> dict[str, Any]:
        pairs = zip(self.examples, self.given, strict=True)
        return {example.id: [answer.text for answer in own] for example, own in pairs}

    @cached_property
    def answer_scores(self) -> list[Score]:
        return [counts.score for counts in self.span_counts]

    def _evidence(self, answer: Answer, prediction: Prediction) -> Evidence:
        return evidence_for_one_of_many(answer)

    def _task_scores(self) -> dict[str, float]:
        candidates = [{answer.text: answer.probability for answer in each.n_best} for each in self.predictions]
        ranking = ranking_scores(self.examples, candidates)
        return span_scores(self.span_counts) | ranking | {"span_threshold": self.threshold_in_use}

    def _scores_of_part(self, numbers: Sequence[int]) -> dict[str, float]:
        spans = span_scores([self.span_counts[number] for number in numbers])
        return super()._scores_of_part(numbers) | {name: spans[name] for name in ("span_exact_f1", "span_overlap_f1")}
