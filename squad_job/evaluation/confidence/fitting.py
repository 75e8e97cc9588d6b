"""Fits a calibration to a set's answers, or evaluates one on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.overlap import context_hashes, packed
from squad_job.evaluation.confidence.calibration import Calibration, Evidence, evidence_for, fit_weights
from squad_job.evaluation.confidence.reliability import Reliability
from squad_job.evaluation.predictions import Answer, Prediction, distinct
from squad_job.evaluation.scoring import Rules, score_answer

FEWEST_QUESTIONS = 30  # needed to fit a calibration or a threshold
_FOLDS = 5
_CANDIDATES = 5  # answers per question to fit on
_Fit = TypeVar("_Fit")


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
