"""How far confidences can be trusted, judged on questions that they were not fitted on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

PRECISIONS = (80, 90, 95)
FEWEST_ANSWERS = 20  # above a threshold that is worth giving
_BINS = 10


class Point(NamedTuple):
    """What --min_confidence would give. The two shares are in percent."""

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
    unjudged: int = 0  # further questions, whose answers have no confidence

    @property
    def expected_error(self) -> float:
        """The mean gap between confidence and accuracy, over ten bins of equal width."""
        bins = np.minimum((self.confidences * _BINS).astype(int), _BINS - 1)
        return float(np.abs(np.bincount(bins, self.confidences - self.right)).sum() / len(bins))

    @cached_property
    def curve(self) -> list[Point]:
        """From the highest threshold down, in thousandths, so that a threshold is exactly what is printed."""
        steps = np.floor(self.confidences[self.has_text] * 1000).astype(int)
        given, right = (np.bincount(steps, each)[::-1] for each in (None, self.right[self.has_text]))
        totals = zip(
            range(len(given) - 1, -1, -1), given, given.cumsum().tolist(), right.cumsum().tolist(), strict=True
        )
        return [
            Point(step / 1000, 100 * answers / (len(self.right) + self.unjudged), 100 * hits / answers, answers)
            for step, new, answers, hits in totals
            if new
        ]

    @property
    def thresholds(self) -> dict[int, Point | None]:
        """For each precision, the threshold that answers the most questions."""
        sound = [point for point in reversed(self.curve) if point.answers >= FEWEST_ANSWERS]
        return {aim: next((point for point in sound if point.precision >= aim), None) for aim in PRECISIONS}

    def summary(self) -> dict[str, Any]:
        by_precision = {str(aim): point and point._asdict() for aim, point in self.thresholds.items()}
        return {"expected_calibration_error": self.expected_error, "thresholds": by_precision}
