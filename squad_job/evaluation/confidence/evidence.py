"""What a prediction says of whether one of its answers is right.

A saved calibration holds a weight for each figure here, by name. To change a figure, give it a new name.
"""

import math
from typing import NamedTuple

from squad_job.evaluation.decoding import Answer, Prediction, plain_text

FEATURES = ("log_odds", "strength", "null_odds", "null_doubt", "log_length")
_SUREST = 1e-4
_MOST_NULL_ODDS = 20


class Evidence(NamedTuple):
    kind: str  # "best" text, a "further" one, "none", or "one of many". Each has its own weights.
    features: tuple[float, ...]


def evidence_for(answer: Answer, prediction: Prediction) -> Evidence:
    """It hardly depends on the null threshold, or on whether "no answer" is allowed, so a caller may change those."""
    best = prediction.best_span
    kind = "none" if not answer.text else "best" if plain_text(answer.text) == plain_text(best.text) else "further"
    subject = answer if kind == "further" else best
    null_odds = min(max(prediction.null_odds, -_MOST_NULL_ODDS), _MOST_NULL_ODDS)
    odds, doubt = _log_odds(_chance_of_its_text(subject, prediction)), math.log1p(math.exp(null_odds))
    return Evidence(kind, (odds, subject.strength, null_odds, doubt, math.log1p(len(subject.text))))


def evidence_for_one_of_many(answer: Answer) -> Evidence:
    """Under --multi_span, an answer has no rivals."""
    return Evidence("one of many", (_log_odds(answer.probability), 0, 0, 0, math.log1p(len(answer.text))))


def _log_odds(chance: float) -> float:
    chance = min(max(chance, _SUREST), 1 - _SUREST)
    return math.log(chance / (1 - chance))


def _chance_of_its_text(answer: Answer, prediction: Prediction) -> float:
    """A text may stand in several places, and an exact match ignores its case and its punctuation."""
    if answer.start is None:  # A written answer's probability is already among all texts.
        return answer.probability
    best, text = prediction.best_span.strength, plain_text(answer.text)
    weights = [(math.exp(each.strength - best), plain_text(each.text)) for each in prediction.n_best if each.text]
    of_its_text = sum(weight for weight, own in weights if own == text) or math.exp(answer.strength - best)
    return of_its_text / sum(weight for weight, _ in weights)
