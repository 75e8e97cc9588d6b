"""Fits a calibration to a set's answers, and judges one on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.overlap import context_marks, packed, unpacked
from squad_job.evaluation.confidence.calibration import Calibration, fit_weights
from squad_job.evaluation.confidence.evidence import Evidence, evidence_for
from squad_job.evaluation.confidence.reliability import Reliability
from squad_job.evaluation.decoding import Answer, Prediction
from squad_job.evaluation.scoring import Rules, mark

_FOLDS = 5
_CANDIDATES = 5  # of each question, to learn from


@dataclass(frozen=True)
class Fitting:
    task: str
    examples: Sequence[Example]
    predictions: Sequence[Prediction]
    rules: Rules
    threshold: float

    def calibration(self, model: str, data: str) -> Calibration:
        weights = fit_weights(case for own in self._cases for case in own)
        fitted_on = {"model": model, "data": data, "questions": len(self.examples)}
        held_out = self._cross_validated.summary() if self._cross_validated else {}
        return Calibration(self.task, weights, fitted_on, held_out, packed(context_marks(self.examples)))

    def reliability(self, given: Calibration | None) -> Reliability | None:
        """Of the given calibration if it has seen none of these contexts, and otherwise by cross-validation."""
        if given and unpacked(given.contexts).isdisjoint(context_marks(self.examples)):
            return self._judged([given] * len(self.examples), cross_validated=False)
        return self._cross_validated

    @cached_property
    def _cross_validated(self) -> Reliability | None:
        """A context's questions share a fold."""
        numbers = {text: n for n, text in enumerate(dict.fromkeys(example.context for example in self.examples))}
        folds = [numbers[example.context] % _FOLDS for example in self.examples]
        pairs = list(zip(folds, self._cases, strict=True))
        without = {
            fold: Calibration(self.task, fit_weights(case for other, own in pairs if other != fold for case in own))
            for fold in set(folds)
        }
        return self._judged([without[fold] for fold in folds], cross_validated=True)

    def _judged(self, calibrations: list[Calibration], *, cross_validated: bool) -> Reliability | None:
        rows = []
        for example, prediction, calibration in zip(self.examples, self.predictions, calibrations, strict=True):
            answer = prediction.answer(self.threshold)
            evidence, is_right = self._case(example, prediction, answer)
            if (confidence := calibration.confidence(evidence)) is not None:
                rows.append((confidence, is_right, bool(answer.text)))
        if not rows:
            return None
        confidences, right, has_text = map(np.array, zip(*rows, strict=True))
        return Reliability(confidences, right, has_text, cross_validated, len(self.examples) - len(rows))

    @cached_property
    def _cases(self) -> list[list[tuple[Evidence, bool]]]:
        def of(example: Example, prediction: Prediction) -> list[tuple[Evidence, bool]]:
            answers = (each for place, each in enumerate(prediction.n_best) if place < _CANDIDATES or not each.text)
            # The best text counts once, wherever else it stands.
            return list(dict(self._case(example, prediction, answer) for answer in reversed([*answers])).items())

        return list(map(of, self.examples, self.predictions))

    def _case(self, example: Example, prediction: Prediction, answer: Answer) -> tuple[Evidence, bool]:
        return evidence_for(answer, prediction), bool(mark(example, answer.text, self.rules).exact)
