"""Measures how well calibrated confidences are, on questions that they were not fitted on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

PRECISIONS = (80, 90, 95)
FEWEST_ANSWERS = 20  # A threshold is recommended only if this many answers pass it.
_BINS = 10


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
