"""What a prediction says of whether one of its answers is right.

A saved calibration holds a weight for each figure here, by name. To change a figure, give it a new name.
"""

import math
import string
from typing import NamedTuple

from squad_job.evaluation.decoding import Answer, Prediction

FEATURES = ("log_odds", "strength", "null_odds", "null_doubt", "log_length")
_SUREST = 1e-4
_MOST_NULL_ODDS = 20
_EDGES = string.punctuation + string.whitespace


class Evidence(NamedTuple):
    kind: str  # "best" text, a "further" one, or "none". Each has its own weights.
    features: tuple[float, ...]


def evidence_for(answer: Answer, prediction: Prediction) -> Evidence:
    """It hardly depends on the null threshold, or on whether "no answer" is allowed, so a caller may change those."""
    best = prediction.best_span
    kind = "none" if not answer.text else "best" if _plain(answer.text) == _plain(best.text) else "further"
    subject = answer if kind == "further" else best
    chance = min(max(_chance_of_its_text(subject, prediction), _SUREST), 1 - _SUREST)
    null_odds = min(max(prediction.null_odds, -_MOST_NULL_ODDS), _MOST_NULL_ODDS)
    odds, doubt = math.log(chance / (1 - chance)), math.log1p(math.exp(null_odds))
    return Evidence(kind, (odds, subject.strength, null_odds, doubt, math.log1p(len(subject.text))))


def _chance_of_its_text(answer: Answer, prediction: Prediction) -> float:
    """A text may stand in several places, and an exact match ignores its case and its punctuation."""
    if answer.start is None:  # A written answer's probability is already among all texts.
        return answer.probability
    best, text = prediction.best_span.strength, _plain(answer.text)
    weights = [(math.exp(each.strength - best), _plain(each.text)) for each in prediction.n_best if each.text]
    return sum(weight for weight, own in weights if own == text) / sum(weight for weight, _ in weights)


def _plain(text: str) -> str:
    return text.casefold().strip(_EDGES).removeprefix("the ").removeprefix("a ").removeprefix("an ")
