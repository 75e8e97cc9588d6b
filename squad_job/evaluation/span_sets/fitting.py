"""Fits the span threshold and the calibration of a --multi_span model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from squad_job.data.examples import Example, Span
from squad_job.evaluation.confidence.calibration import Calibration, Evidence, log_odds
from squad_job.evaluation.confidence.fitting import Fitting
from squad_job.evaluation.languages import normalised
from squad_job.evaluation.predictions import Answer, Prediction
from squad_job.evaluation.scoring import harmonic_mean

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
