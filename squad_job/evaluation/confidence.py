"""Fits a calibration on held-out answers, and measures how reliable its confidences are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.overlap import context_hashes, packed
from squad_job.evaluation.calibration import Calibration, Evidence, evidence_for, fit_weights
from squad_job.evaluation.predictions import Answer, Prediction, distinct
from squad_job.evaluation.scoring import Rules, score_answer

PRECISIONS = (80, 90, 95)
FEWEST_ANSWERS = 20  # A threshold is recommended only if this many answers pass it.
_BINS = 10
FEWEST_QUESTIONS = 30  # needed to fit a calibration or a threshold
_FOLDS = 5
_CANDIDATES = 5  # answers per question to fit on
_Fit = TypeVar("_Fit")


class Point(NamedTuple):
    """The coverage and the precision, in percent, at one --min_confidence."""

    min_confidence: float
    answered: float  # of all the questions
    precision: float  # exact matches, of the answers given
    answers: int


@dataclass(frozen=True)
class Reliability:
    confidences: np.ndarray  # [questions]
    right: np.ndarray
    has_text: np.ndarray  # The model did not itself say "no answer".
    cross_validated: bool  # Otherwise a calibration from other questions gave the confidences.
    unrated: int = 0  # further questions, whose answers have no confidence

    @property
    def expected_error(self) -> float:
        """Returns the expected calibration error: the mean gap between confidence and accuracy, over ten equal bins."""
        bins = np.minimum((self.confidences * _BINS).astype(int), _BINS - 1)
        return float(np.abs(np.bincount(bins, self.confidences - self.right)).sum() / len(bins))

    @cached_property
    def curve(self) -> list[Point]:
        """Lists the points from the highest threshold down. Thresholds are thousandths, so they print exactly."""
        steps = np.floor(self.confidences[self.has_text] * 1000).astype(int)
        given, right = (np.bincount(steps, each)[::-1] for each in (None, self.right[self.has_text]))
        totals = zip(
            range(len(given) - 1, -1, -1), given, given.cumsum().tolist(), right.cumsum().tolist(), strict=True
        )
        return [
            Point(step / 1000, 100 * answers / (len(self.right) + self.unrated), 100 * hits / answers, answers)
            for step, new, answers, hits in totals
            if new
        ]

    @property
    def thresholds(self) -> dict[int, Point | None]:
        """Finds, for each target precision, the threshold that reaches it and answers the most questions."""
        eligible = [point for point in reversed(self.curve) if point.answers >= FEWEST_ANSWERS]
        return {target: next((point for point in eligible if point.precision >= target), None) for target in PRECISIONS}

    def summary(self) -> dict[str, Any]:
        by_precision = {str(target): point and point._asdict() for target, point in self.thresholds.items()}
        return {"expected_calibration_error": self.expected_error, "thresholds": by_precision}


def cross_fit(examples: Sequence[Example], numbers: Sequence[int], fit: Callable[[list[int]], _Fit]) -> dict[int, _Fit]:
    """Splits the questions with these indices into folds, and maps each to what `fit` gives on the other folds.

    A context's questions share a fold, unless there is only one context.
    """
    contexts = {text: place for place, text in enumerate(sorted({examples[n].context for n in numbers}))}
    groups = [contexts[examples[n].context] for n in numbers] if len(contexts) > 1 else range(len(numbers))
    folds = {n: group % _FOLDS for n, group in zip(numbers, groups, strict=True)}
    fits = {fold: fit([n for n in numbers if folds[n] != fold]) for fold in set(folds.values())}
    return {n: fits[fold] for n, fold in folds.items()}


@dataclass(frozen=True)
class Fitting:
    """Fits and evaluates calibrations, on the answers to questions that the model was not trained on."""

    task: str
    examples: Sequence[Example]
    predictions: Sequence[Prediction]
    rules: Rules
    threshold: float

    @property
    def has_enough(self) -> bool:
        return len(self.examples) >= FEWEST_QUESTIONS

    def calibration(self, model: str, data: str) -> Calibration | None:
        """Fits a calibration, or returns None if there are too few questions."""
        if not self.has_enough:
            return None
        weights = self._fit(range(len(self.examples))).weights
        fitted_on = {"model": model, "data": data, "questions": len(self.examples)}
        held_out = self._cross_validated.summary() if self._cross_validated else {}
        return Calibration(self.task, weights, fitted_on, held_out, packed(context_hashes(self.examples)))

    def reliability(self, given: Calibration | None) -> Reliability | None:
        """Evaluates a calibration on these questions, or cross-validates if it was fitted on any of them."""
        if given and not given.contexts_among(self.examples):
            return self._evaluate([given] * len(self.examples), cross_validated=False)
        return self._cross_validated if self.has_enough else None

    @cached_property
    def _cross_validated(self) -> Reliability | None:
        calibrations = cross_fit(self.examples, range(len(self.examples)), self._fit)
        return self._evaluate(list(calibrations.values()), cross_validated=True)

    def _fit(self, numbers: Sequence[int]) -> Calibration:
        return Calibration(self.task, fit_weights(case for number in numbers for case in self._cases[number]))

    def _evaluate(self, calibrations: list[Calibration], *, cross_validated: bool) -> Reliability | None:
        rows = []
        for example, prediction, calibration in zip(self.examples, self.predictions, calibrations, strict=True):
            for answer in self._given(prediction):
                evidence, is_right = self._case(example, prediction, answer)
                rows.append((calibration.confidence(evidence), is_right, bool(answer.text)))
        if not (rated := [row for row in rows if row[0] is not None]):
            return None
        confidences, right, has_text = map(np.array, zip(*rated, strict=True))
        return Reliability(confidences, right, has_text, cross_validated, len(rows) - len(rated))

    @cached_property
    def _cases(self) -> list[list[tuple[Evidence, bool]]]:
        pairs = zip(self.examples, self.predictions, strict=True)
        return [[self._case(example, each, answer) for answer in self._candidates(each)] for example, each in pairs]

    def _given(self, prediction: Prediction) -> list[Answer]:
        return [prediction.answer(self.threshold)]

    def _candidates(self, prediction: Prediction) -> list[Answer]:
        """Returns the answers to fit on: those that --top_k would list, and "no answer"."""
        spans = distinct((answer for answer in prediction.n_best if answer.text), _CANDIDATES)
        return [*spans, *(answer for answer in prediction.n_best if not answer.text)]

    def _case(self, example: Example, prediction: Prediction, answer: Answer) -> tuple[Evidence, bool]:
        return evidence_for(answer, prediction), bool(score_answer(example, answer.text, self.rules).exact)
