"""Ranks the answers to one question across documents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

from squad_job.evaluation.decoding import Answer, Prediction, probabilities_of


def pooled(by_document: Mapping[str, Prediction]) -> Prediction:
    """As if the documents were the windows of one context: probabilities are shared out among all their candidates."""
    named = [
        Prediction(_from(name, each.n_best), each.null_odds, _from(name, each.elsewhere))
        for name, each in by_document.items()
    ]
    if len(named) == 1:
        return named[0]
    answers = [answer for each in named for answer in each.n_best]
    if all(answer.start is None for answer in answers):  # Written ones, whose probabilities already compare.
        own = sorted((each.n_best[0] for each in named), key=lambda answer: (not answer.text, -answer.strength))
        return Prediction([answer for answer in own if answer.text] or own[:1], -inf if own[0].text else inf)

    spans = [answer for answer in answers if answer.text]
    nulls = [answer for answer in answers if not answer.text]
    # Documents without the answer rightly favour "no answer", so only the least sure of them counts.
    null = [min(nulls, key=_strength)] if len(nulls) == len(named) else []
    null_odds = min(each.null_odds + each.best_span.strength for each in named) - max(map(_strength, spans))
    ranked = sorted(spans + null, key=_strength, reverse=True)
    shares = zip(ranked, probabilities_of([answer.strength for answer in ranked]), strict=True)
    n_best = [replace(answer, probability=share) for answer, share in shares]
    # The further spans for --top_k take no share, or asking for them would change the best one's score.
    further = (answer for each in named for answer in each.elsewhere)
    return Prediction(n_best, null_odds, [answer.on_the_scale_of(n_best[0]) for answer in further])


def _from(document: str, answers: Sequence[Answer]) -> list[Answer]:
    return [replace(answer, document=document) if answer.text else answer for answer in answers]


def _strength(answer: Answer) -> float:
    return answer.strength
