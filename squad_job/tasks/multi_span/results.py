"""The results of a model that gives all of a question's answers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from squad_job.data.examples import Example, Span
from squad_job.data.overlap import context_hashes
from squad_job.evaluation.calibration import Calibration, Evidence, log_odds
from squad_job.evaluation.confidence import FEWEST_QUESTIONS, Fitting, Reliability
from squad_job.evaluation.languages import normalised
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.evaluation.report import Line, ScoredAnswer
from squad_job.evaluation.results import Results
from squad_job.evaluation.scoring import Score, harmonic_mean
from squad_job.tasks.multi_span.scores import ranking_scores, span_scores

UNFITTED_THRESHOLD = 0.5
_FURTHER_CANDIDATES = 5  # spans below the threshold that the calibration is also fitted on


def spans_given(prediction: Prediction, threshold: float, *, allow_null: bool) -> list[Answer]:
    likely = [answer for answer in prediction.n_best if answer.probability >= threshold]
    return likely if likely or allow_null else prediction.n_best[:1]


def fit_threshold(
    examples: Sequence[Example], predictions: Sequence[Prediction], language: str, *, allow_null: bool
) -> float:
    """Returns the span threshold that gives the best overlap F1.

    Unlike the official score, this gives nothing for a rightly empty set. In a long document most sets are empty, and
    never answering would win.
    """
    gains, true_spans = [], 0
    for example, prediction in zip(examples, predictions, strict=True):
        truths = {each: normalised(each.text, language) for each in example.answers}
        true_spans += len(set(truths.values()))
        for place, (probability, *gain) in enumerate(_gains(prediction.n_best, truths, language)):
            gains.append((probability if place or allow_null else math.inf, *gain))
    if not (true_spans and gains):
        return UNFITTED_THRESHOLD
    probabilities, of_given, of_true = np.array(sorted(gains, reverse=True)).T
    scores = harmonic_mean(of_given.cumsum() / np.arange(1, len(gains) + 1), of_true.cumsum() / true_spans)
    below = np.append(probabilities[1:], 0)
    best = np.where(probabilities > below, scores, -1).argmax()  # No threshold separates equal probabilities.
    return float(min(probabilities[best], 1) + below[best]) / 2 if scores[best] else UNFITTED_THRESHOLD


def _gains(answers: Sequence[Answer], truths: dict[Span, str], language: str) -> Iterator[tuple[float, float, float]]:
    """Yields each answer's probability, its overlap precision, and the recall that it adds to the earlier answers'."""
    covered = dict.fromkeys(truths.values(), 0.0)
    for answer in answers:
        text, right, added = normalised(answer.text, language) if truths else "", 0.0, 0.0
        for truth, true_text in truths.items():
            shared = _shared_characters(answer, truth)
            of_answer, of_truth = (1, 1) if text == true_text else (shared / len(answer.text), shared / len(truth.text))
            right, added = max(right, of_answer), added + max(of_truth - covered[true_text], 0)
            covered[true_text] = max(covered[true_text], of_truth)
        yield answer.probability, right, added


def _shared_characters(answer: Answer, truth: Span) -> int:
    """Measures the overlap by offsets. The official scorer's substring search is too slow for every candidate."""
    if answer.start is None or answer.end is None or truth.start is None:
        return 0
    return max(min(answer.end, truth.start + len(truth.text)) - max(answer.start, truth.start), 0)


def evidence_for_one_of_many(answer: Answer) -> Evidence:
    """Returns the features of a --multi_span answer, whose probability is independent of the other answers."""
    return Evidence("one of many", (log_odds(answer.probability), 0, 0, 0, math.log1p(len(answer.text))))


@dataclass(frozen=True)
class SpanSetFitting(Fitting):
    """Fits a --multi_span calibration, for which a span is right if it exactly matches a true one."""

    allow_null: bool
    is_threshold_fitted: bool

    def calibration(self, model: str, data: str) -> Calibration:
        """Fits a calibration. With too few questions, it has no weights and only saves the threshold."""
        found = super().calibration(model, data) or Calibration(self.task, {})
        return replace(found, span_threshold=self.threshold, is_threshold_fitted=self.is_threshold_fitted)

    def _given(self, prediction: Prediction) -> list[Answer]:
        return spans_given(prediction, self.threshold, allow_null=self.allow_null)

    def _candidates(self, prediction: Prediction) -> list[Answer]:
        return prediction.n_best[: len(self._given(prediction)) + _FURTHER_CANDIDATES]

    def _case(self, example: Example, prediction: Prediction, answer: Answer) -> tuple[Evidence, bool]:
        text, language = normalised(answer.text, self.rules.language), self.rules.language
        return evidence_for_one_of_many(answer), any(text == normalised(t.text, language) for t in example.answers)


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
