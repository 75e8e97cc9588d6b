"""Turns start and end logits into each question's best answers."""

import math
import string
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import regex

from squad_job.data.examples import Example
from squad_job.data.windows import Windows
from squad_job.evaluation.span_search import TakenSpans, WindowLogits, best_spans, non_overlapping_spans
from squad_job.evaluation.whole_words import WholeWords

_EDGES = string.punctuation + string.whitespace
# Modifier letters, such as ー and the tatweel, are left out, as they also serve as dashes.
_LETTER_OR_DIGIT = regex.compile(r"[\p{Cased_Letter}\p{Other_Letter}\p{Number}]")


@dataclass(frozen=True, slots=True)
class Answer:
    """`text` is `context[start:end]`. "No answer" has no text and no offsets."""

    text: str
    start: int | None
    end: int | None
    start_logit: float
    end_logit: float
    probability: float
    confidence: float | None = None  # once it has been chosen, and if there is a calibration
    document: str | None = None  # if several documents were searched

    @property
    def strength(self) -> float:
        """Returns the span's score before the softmax over a question's candidates."""
        return self.start_logit + self.end_logit

    def on_the_scale_of(self, best: "Answer") -> "Answer":
        """Scores a candidate that was left out of the softmax."""
        return replace(self, probability=best.probability * math.exp(min(self.strength - best.strength, 0)))

    @property
    def pool(self) -> Hashable:
        """Returns a key that equal answers share: the normalised text, or the position if the text has no words."""
        return plain_text(self.text) if has_words(self.text) else (self.document, self.start, self.text)

    def summary(self) -> dict[str, Any]:
        place = {"start": self.start, "end": self.end}
        return {"answer": self.text, "score": self.probability} | place | {"confidence": self.confidence}


@dataclass(frozen=True)
class Prediction:
    n_best: list[Answer]  # best first; it always holds the best span and, where that is allowed, "no answer"
    null_odds: float  # the score of "no answer" minus the best span's
    elsewhere: Sequence[Answer] = ()  # non-overlapping spans for --top_k, as `n_best` is mostly near-duplicates

    @property
    def candidates(self) -> list[Answer]:
        """Merges `n_best` and `elsewhere`, best first."""
        listed = {(answer.document, answer.start, answer.end) for answer in self.n_best}
        further = (answer for answer in self.elsewhere if (answer.document, answer.start, answer.end) not in listed)
        return sorted([*self.n_best, *further], key=lambda answer: -answer.strength)

    @property
    def best_span(self) -> Answer:
        return next((answer for answer in self.n_best if answer.text), self.n_best[0])

    def share_of(self, answer: Answer) -> float:
        """Returns the total probability, among the spans of `n_best`, of those that count as this same answer."""
        weights, total = self._weights_by_pool
        return (weights.get(answer.pool) or math.exp(answer.strength - self.best_span.strength)) / total

    @cached_property
    def _weights_by_pool(self) -> tuple[dict[Hashable, float], float]:
        weights: dict[Hashable, float] = defaultdict(float)
        for answer in self.n_best:
            if answer.text:
                weights[answer.pool] += math.exp(answer.strength - self.best_span.strength)
        return weights, sum(weights.values())

    def answer(self, threshold: float) -> Answer:
        null = next((answer for answer in self.n_best if not answer.text), None)
        return null if null and self.null_odds > threshold else self.best_span


def distinct(answers: Iterable[Answer], count: int) -> list[Answer]:
    """Keeps the first `count` answers that share neither a place nor a text with an earlier one of their document."""
    kept: list[Answer] = []
    texts: set[tuple[str | None, str]] = set()
    taken: dict[str | None, TakenSpans] = defaultdict(TakenSpans)
    for answer in answers:
        if len(kept) == count:
            break
        if answer.start is not None and (answer.end or 0) > taken[answer.document].free_until(answer.start):
            continue
        if (text := (answer.document, plain_text(answer.text))) not in texts:
            kept.append(answer)
            texts.add(text)
            if answer.start is not None:
                taken[answer.document].add(answer.start, answer.end or 0)
    return kept


def has_words(text: str) -> bool:
    """Tells whether a text holds more than punctuation, symbols and spaces."""
    return bool(_LETTER_OR_DIGIT.search(text))


def plain_text(text: str) -> str:
    """Drops case, outer punctuation and a leading article. A text with no words would leave nothing, so it stays."""
    if not has_words(text):
        return text
    return text.casefold().strip(_EDGES).removeprefix("the ").removeprefix("a ").removeprefix("an ")


def softmax(strengths: Sequence[float]) -> list[float]:
    """Returns the softmax of the scores."""
    weights = np.exp(np.subtract(strengths, max(strengths)))
    return (weights / weights.sum()).tolist()


class Limits(NamedTuple):
    n_best_size: int
    max_answer_length: int
    allow_null: bool
    top_k: int | None = None
    align_to_words: bool = False


def by_question(windows: Windows, logits: Sequence[np.ndarray]) -> list[list[WindowLogits]]:
    return [[WindowLogits(*windows.context_of(index), logits[index]) for index in own] for own in windows.by_example()]


def decode(
    examples: Sequence[Example], windows: Windows, logits: Sequence[np.ndarray], limits: Limits
) -> list[Prediction]:
    """Decodes each question's best answers. Each window's logits are [2, length]."""
    pairs = zip(examples, by_question(windows, logits), strict=True)
    return [decode_one(example.context, own, limits) for example, own in pairs]


def decode_one(context: str, windows: Sequence[WindowLogits], limits: Limits) -> Prediction:
    if limits.align_to_words:
        words = WholeWords(context)
        windows = [window._replace(offsets=words.around(window.offsets)) for window in windows]
    spans = best_spans(windows, limits.n_best_size, limits.max_answer_length)
    # Windows without the answer rightly favour "no answer", so take the lowest null score of all windows.
    null = min((window.logits[:, 0].tolist() for window in windows), key=sum)
    prediction = rank(context, spans, null, limits)
    if (limits.top_k or 1) == 1:
        return prediction
    apart = _distinct_spans(context, windows, limits.max_answer_length, prediction.n_best[0])
    return replace(prediction, elsewhere=list(islice(apart, min(limits.top_k or 1, len(context)))))


def _distinct_spans(context: str, windows: Sequence[WindowLogits], max_length: int, best: Answer) -> Iterator[Answer]:
    """Yields the best span, then the best with another place and text, and so on. `best` scales the probability."""
    texts: set[str] = set()

    def is_new(start: int, end: int) -> bool:
        return plain_text(context[start:end]) not in texts

    for start, end, start_logit, end_logit in non_overlapping_spans(windows, max_length, is_new):
        texts.add(plain_text(context[start:end]))
        yield Answer(context[start:end], start, end, start_logit, end_logit, 0).on_the_scale_of(best)


def rank(context: str, spans: np.ndarray, null: list[float], limits: Limits) -> Prediction:
    """Takes a softmax over the best spans and "no answer". `spans` is [n, 4], with no position twice."""
    best: dict[tuple[int, int] | tuple[None, None], list[float]] = {}
    for row in np.argsort(-spans[:, 2:].sum(1), kind="stable")[: limits.n_best_size]:
        start, end, *pair = spans[row].tolist()
        best[int(start), int(end)] = pair
    null_odds = sum(null) - max(map(sum, best.values()), default=sum(null))
    if limits.allow_null or not best:
        if len(best) == limits.n_best_size > 1:
            best.popitem()
        best[None, None] = null
    ranked = sorted(best.items(), key=lambda item: -sum(item[1]))
    shares = softmax([sum(pair) for _, pair in ranked])
    answers = [
        Answer("" if start is None else context[start:end], start, end, pair[0], pair[1], share)
        for ((start, end), pair), share in zip(ranked, shares, strict=True)
    ]
    return Prediction(answers, null_odds)
