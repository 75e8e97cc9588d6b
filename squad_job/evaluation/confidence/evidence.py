"""Computes the features from which a calibration predicts whether an answer is right.

A saved calibration holds a weight for each feature, by name. To change a feature, give it a new name.
"""

import math
from typing import NamedTuple

from squad_job.evaluation.decoding import Answer, Prediction, is_filler

FEATURES = ("log_odds", "strength", "null_odds", "null_doubt", "log_length")
_EPSILON = 1e-4
_MAX_NULL_ODDS = 20


class Evidence(NamedTuple):
    kind: str  # "best", "further" (a runner-up), "none" or "one of many" (--multi_span). Each has its own weights.
    features: tuple[float, ...]


def evidence_for(answer: Answer, prediction: Prediction) -> Evidence:
    """Returns an answer's features. They hardly depend on the "no answer" settings, so a caller may change those."""
    best = prediction.best_span
    kind = "none" if not answer.text else "best" if answer.pool == best.pool else "further"
    subject = answer if kind == "further" else best
    null_odds = min(max(prediction.null_odds, -_MAX_NULL_ODDS), _MAX_NULL_ODDS)
    odds, doubt = _log_odds(_text_probability(subject, prediction)), math.log1p(math.exp(null_odds))
    return Evidence(kind, (odds, subject.strength, null_odds, doubt, math.log1p(len(subject.text))))


def evidence_for_one_of_many(answer: Answer) -> Evidence:
    """Returns the features of a --multi_span answer, whose probability is independent of the other answers."""
    return Evidence("one of many", (_log_odds(answer.probability), 0, 0, 0, math.log1p(len(answer.text))))


def _log_odds(probability: float) -> float:
    probability = min(max(probability, _EPSILON), 1 - _EPSILON)
    return math.log(probability / (1 - probability))


def _text_probability(answer: Answer, prediction: Prediction) -> float:
    """Sums the probabilities of all candidates with this text. An exact match ignores place, case and punctuation."""
    if answer.start is None:  # A generated answer's probability is already that of its text.
        return answer.probability
    if is_filler(answer.text):  # The dashes or dots of a blank form get high logits, but answer nothing.
        return 0
    return prediction.share_of(answer)
