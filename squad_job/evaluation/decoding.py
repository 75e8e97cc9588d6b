"""Turns start and end logits into each question's best answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.windows import Windows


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

    def summary(self) -> dict[str, Any]:
        place = {"start": self.start, "end": self.end}
        return {"answer": self.text, "score": self.probability} | place | {"confidence": self.confidence}


@dataclass(frozen=True, slots=True)
class Prediction:
    n_best: list[Answer]  # best first; it always holds the best span and, where that is allowed, "no answer"
    null_odds: float  # the score of "no answer", less the best span's

    @property
    def best_span(self) -> Answer:
        return next((answer for answer in self.n_best if answer.text), self.n_best[0])

    def answer(self, threshold: float) -> Answer:
        null = next((answer for answer in self.n_best if not answer.text), None)
        return null if null and self.null_odds > threshold else self.best_span


class WindowLogits(NamedTuple):
    position: int  # of the window's first context token
    offsets: np.ndarray  # [context tokens, 2]: in characters
    logits: np.ndarray  # [2, length]


def by_question(windows: Windows, logits: Sequence[np.ndarray]) -> list[list[WindowLogits]]:
    questions: list[list[WindowLogits]] = [[] for _ in windows.answer_lengths]
    for index, example in enumerate(windows.rows["example"].tolist()):
        questions[example].append(WindowLogits(*windows.context_of(index), logits[index]))
    return questions


def decode(
    examples: Sequence[Example],
    windows: Windows,
    logits: Sequence[np.ndarray],  # for each window, [2, length]
    *,
    n_best_size: int,
    max_answer_length: int,
    allow_null: bool,
) -> list[Prediction]:
    pairs = zip(examples, by_question(windows, logits), strict=True)
    return [decode_one(example.context, own, n_best_size, max_answer_length, allow_null) for example, own in pairs]


def decode_one(
    context: str, windows: Sequence[WindowLogits], n_best_size: int, max_answer_length: int, allow_null: bool
) -> Prediction:
    spans = np.concatenate([_spans(*window, n_best_size, max_answer_length) for window in windows])
    # Windows without the answer rightly favour "no answer", so only the least sure of them counts.
    null = min((window.logits[:, 0].tolist() for window in windows), key=sum)
    return rank(context, spans, null, n_best_size, allow_null)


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


def rank(context: str, spans: np.ndarray, null: list[float], n_best_size: int, allow_null: bool) -> Prediction:
    best: dict[tuple[int, int] | tuple[None, None], list[float]] = {}
    for row in np.argsort(-spans[:, 2:].sum(1), kind="stable"):
        start, end, *pair = spans[row].tolist()
        best.setdefault((int(start), int(end)), pair)  # Overlapping windows find the same span.
        if len(best) == n_best_size:
            break
    null_odds = sum(null) - max(map(sum, best.values()), default=sum(null))
    if allow_null or not best:
        if len(best) == n_best_size > 1:
            best.popitem()
        best[None, None] = null

    ranked = sorted(best.items(), key=lambda item: -sum(item[1]))
    weights = np.exp([sum(pair) - sum(ranked[0][1]) for _, pair in ranked])
    n_best = [
        Answer("" if start is None else context[start:end], start, end, pair[0], pair[1], probability)
        for ((start, end), pair), probability in zip(ranked, (weights / weights.sum()).tolist(), strict=True)
    ]
    return Prediction(n_best, null_odds)
