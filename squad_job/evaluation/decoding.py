"""Turns start and end logits into each question's best answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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

    def summary(self) -> dict[str, Any]:
        return {"answer": self.text, "score": self.probability, "start": self.start, "end": self.end}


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


def decode(
    examples: Sequence[Example],
    windows: Windows,
    logits: Sequence[np.ndarray],  # for each window, [2, length]
    *,
    n_best_size: int,
    max_answer_length: int,
    allow_null: bool,
) -> list[Prediction]:
    bounds = np.searchsorted(windows.rows["example"], np.arange(len(examples) + 1)).tolist()
    predictions = []
    for example, first, beyond in zip(examples, bounds, bounds[1:], strict=False):
        own = range(first, beyond)
        spans = np.concatenate([_spans(*windows.context_of(n), logits[n], n_best_size, max_answer_length) for n in own])
        # Windows without the answer rightly favour "no answer", so only the least sure of them counts.
        null = min((logits[n][:, 0].tolist() for n in own), key=sum)
        predictions.append(_rank(example.context, spans, null, n_best_size, allow_null))
    return predictions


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


def _rank(context: str, spans: np.ndarray, null: list[float], n_best_size: int, allow_null: bool) -> Prediction:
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
