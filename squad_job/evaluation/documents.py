"""Ranks the answers to one question across documents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from operator import attrgetter

from squad_job.evaluation.decoding import Answer, Prediction, softmax

_strength = attrgetter("strength")


def pooled(by_document: Mapping[str, Prediction]) -> Prediction:
    """Merges the predictions as if the documents were one context's windows, with one softmax over all candidates."""
    named = [
        Prediction(_with_document(name, each.n_best), each.null_odds, _with_document(name, each.elsewhere))
        for name, each in by_document.items()
    ]
    if len(named) == 1:
        return named[0]
    answers = [answer for each in named for answer in each.n_best]
    if all(answer.start is None for answer in answers):  # Generated answers' probabilities are already comparable.
        own = sorted((each.n_best[0] for each in named), key=lambda answer: (not answer.text, -answer.strength))
        return Prediction([answer for answer in own if answer.text] or own[:1], -inf if own[0].text else inf)

    spans = [answer for answer in answers if answer.text]
    nulls = [answer for answer in answers if not answer.text]
    # Documents without the answer rightly favour "no answer", so take the lowest null score of all documents.
    null = [min(nulls, key=_strength)] if len(nulls) == len(named) else []
    null_odds = min(each.null_odds + each.best_span.strength for each in named) - max(map(_strength, spans))
    ranked = sorted(spans + null, key=_strength, reverse=True)
    shares = zip(ranked, softmax([answer.strength for answer in ranked]), strict=True)
    n_best = [replace(answer, probability=share) for answer, share in shares]
    # The extra spans for --top_k stay out of the softmax, or asking for them would change the best one's score.
    further = (answer for each in named for answer in each.elsewhere)
    return Prediction(n_best, null_odds, [answer.on_the_scale_of(n_best[0]) for answer in further])


def _with_document(document: str, answers: Sequence[Answer]) -> list[Answer]:
    return [replace(answer, document=document) if answer.text else answer for answer in answers]
