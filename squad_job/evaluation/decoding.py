"""Turns start and end logits into each question's best answers."""

import math
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.windows import Windows

_EDGES = string.punctuation + string.whitespace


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
    document: str | None = None  # where a question was put to several

    @property
    def strength(self) -> float:
        """The logarithm of its probability, before that is shared out among a question's candidates."""
        return self.start_logit + self.end_logit

    def on_the_scale_of(self, best: "Answer") -> "Answer":
        """For one that took no share when the probability was shared out."""
        return replace(self, probability=best.probability * math.exp(min(self.strength - best.strength, 0)))

    def repeats(self, other: "Answer") -> bool:
        """Whether the two overlap, or have one text. Two documents may each give that text."""
        if self.document != other.document:
            return False
        if max(self.start or 0, other.start or 0) < min(self.end or 0, other.end or 0):
            return True
        return plain_text(self.text) == plain_text(other.text) and bool(self.text) == bool(other.text)

    def summary(self) -> dict[str, Any]:
        place = {"start": self.start, "end": self.end}
        return {"answer": self.text, "score": self.probability} | place | {"confidence": self.confidence}


@dataclass(frozen=True, slots=True)
class Prediction:
    n_best: list[Answer]  # best first; it always holds the best span and, where that is allowed, "no answer"
    null_odds: float  # the score of "no answer", less the best span's
    elsewhere: Sequence[Answer] = ()  # for --top_k, as `n_best` is mostly shifted copies of a few spans

    @property
    def candidates(self) -> list[Answer]:
        """Best first."""
        listed = {(answer.document, answer.start, answer.end) for answer in self.n_best}
        further = (answer for answer in self.elsewhere if (answer.document, answer.start, answer.end) not in listed)
        return sorted([*self.n_best, *further], key=lambda answer: -answer.strength)

    @property
    def best_span(self) -> Answer:
        return next((answer for answer in self.n_best if answer.text), self.n_best[0])

    def answer(self, threshold: float) -> Answer:
        null = next((answer for answer in self.n_best if not answer.text), None)
        return null if null and self.null_odds > threshold else self.best_span


def distinct(answers: Iterable[Answer], count: int) -> list[Answer]:
    """The first so many that repeat none before them."""
    kept: list[Answer] = []
    for answer in answers:
        if len(kept) == count:
            break
        if not any(map(answer.repeats, kept)):
            kept.append(answer)
    return kept


def plain_text(text: str) -> str:
    return text.casefold().strip(_EDGES).removeprefix("the ").removeprefix("a ").removeprefix("an ")


def probabilities_of(strengths: Sequence[float]) -> list[float]:
    """They add up to 1."""
    weights = np.exp(np.subtract(strengths, max(strengths)))
    return (weights / weights.sum()).tolist()


class Limits(NamedTuple):
    n_best_size: int
    max_answer_length: int
    allow_null: bool
    top_k: int | None = None


class WindowLogits(NamedTuple):
    position: int  # of the window's first context token
    offsets: np.ndarray  # [context tokens, 2]: in characters
    logits: np.ndarray  # [2, length]


def by_question(windows: Windows, logits: Sequence[np.ndarray]) -> list[list[WindowLogits]]:
    return [[WindowLogits(*windows.context_of(index), logits[index]) for index in own] for own in windows.by_example()]


def decode(
    examples: Sequence[Example], windows: Windows, logits: Sequence[np.ndarray], limits: Limits
) -> list[Prediction]:
    """Each window's logits are [2, length]."""
    pairs = zip(examples, by_question(windows, logits), strict=True)
    return [decode_one(example.context, own, limits) for example, own in pairs]


def decode_one(context: str, windows: Sequence[WindowLogits], limits: Limits) -> Prediction:
    spans = np.concatenate([_spans(*window, limits.n_best_size, limits.max_answer_length) for window in windows])
    # Windows without the answer rightly favour "no answer", so only the least sure of them counts.
    null = min((window.logits[:, 0].tolist() for window in windows), key=sum)
    prediction = rank(context, spans, null, limits)
    if (limits.top_k or 1) == 1:
        return prediction
    apart = _spans_apart(context, windows, limits.max_answer_length, prediction.n_best[0])
    return replace(prediction, elsewhere=list(islice(apart, limits.top_k)))


def _spans_apart(context: str, windows: Sequence[WindowLogits], max_length: int, best: Answer) -> Iterator[Answer]:
    """Of all spans, the best, then the best that repeats none so far, and so on. `best` gives the scale."""
    spans = np.concatenate([_spans(*window, len(window.offsets), max_length) for window in windows])
    spans, texts = spans[np.argsort(-spans[:, 2] - spans[:, 3], kind="stable")], set()
    while len(spans):
        (start, end, *pair), spans = spans[0].tolist(), spans[1:]
        text = context[int(start) : int(end)]
        if plain_text(text) not in texts:
            texts.add(plain_text(text))
            yield Answer(text, int(start), int(end), pair[0], pair[1], 0).on_the_scale_of(best)
            spans = spans[(spans[:, 1] <= start) | (spans[:, 0] >= end)]


def _spans(position: int, offsets: np.ndarray, logits: np.ndarray, n_best_size: int, max_length: int) -> np.ndarray:
    """A window's candidates [n, 4]: start and end characters, start and end logits."""
    tokens = np.flatnonzero(offsets[:, 0] < offsets[:, 1])
    start_logits, end_logits = logits[:, position : position + len(offsets)]
    starts = tokens[np.argsort(-start_logits[tokens], kind="stable")[:n_best_size]]
    ends = tokens[np.argsort(-end_logits[tokens], kind="stable")[:n_best_size]]
    gaps = ends - starts[:, None]
    rows, columns = np.nonzero((gaps >= 0) & (gaps < max_length))
    # With no valid pair among the best, single tokens are still an answer.
    starts, ends = (starts[rows], ends[columns]) if len(rows) else (starts, starts)
    return np.stack([offsets[starts, 0], offsets[ends, 1], start_logits[starts], end_logits[ends]], 1, dtype=np.float64)


def rank(context: str, spans: np.ndarray, null: list[float], limits: Limits) -> Prediction:
    best: dict[tuple[int, int] | tuple[None, None], list[float]] = {}
    for row in np.argsort(-spans[:, 2:].sum(1), kind="stable"):
        start, end, *pair = spans[row].tolist()
        best.setdefault((int(start), int(end)), pair)  # Overlapping windows find the same span.
        if len(best) == limits.n_best_size:
            break
    null_odds = sum(null) - max(map(sum, best.values()), default=sum(null))
    if limits.allow_null or not best:
        if len(best) == limits.n_best_size > 1:
            best.popitem()
        best[None, None] = null
    ranked = sorted(best.items(), key=lambda item: -sum(item[1]))
    shares = probabilities_of([sum(pair) for _, pair in ranked])
    answers = [
        Answer("" if start is None else context[start:end], start, end, pair[0], pair[1], share)
        for ((start, end), pair), share in zip(ranked, shares, strict=True)
    ]
    return Prediction(answers, null_odds)
