"""Turns start and end logits into each question's best answers, without ever holding all of its windows' spans."""

import heapq
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from squad_job.config.groups import TaskSettings
from squad_job.data.examples import Example
from squad_job.data.windows import Windows
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.predictions import Answer, Prediction, WholeWords, free_until, plain_text, softmax
from squad_job.evaluation.results import Results
from squad_job.evaluation.scoring import Score, best_thresholds, threshold_curve
from squad_job.runtime.files import write_json

_PAIRS_AT_ONCE = 1 << 18


class Limits(NamedTuple):
    n_best_size: int
    max_answer_length: int
    allow_null: bool
    top_k: int | None = None
    align_to_words: bool = False

    @classmethod
    def of(cls, settings: TaskSettings) -> "Limits":
        allow_null, aligned = bool(settings.version_2_with_negative), bool(settings.align_to_words)
        return cls(settings.n_best_size, settings.max_answer_length, allow_null, settings.top_k, aligned)


class WindowLogits(NamedTuple):
    position: int  # of the window's first context token
    offsets: np.ndarray  # [context tokens, 2]: in characters
    logits: np.ndarray  # [2, length]

    @property
    def context_logits(self) -> np.ndarray:  # [2, context tokens]
        return self.logits[:, self.position : self.position + len(self.offsets)]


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
    spans = _best_spans(windows, limits.n_best_size, limits.max_answer_length)
    # Windows without the answer rightly favour "no answer", so take the lowest null score of all windows.
    null = min((window.logits[:, 0].tolist() for window in windows), key=sum)
    prediction = rank(context, spans, null, limits)
    if (limits.top_k or 1) == 1:
        return prediction
    apart = _distinct_spans(context, windows, limits.max_answer_length, prediction.n_best[0])
    return replace(prediction, elsewhere=list(islice(apart, min(limits.top_k or 1, len(context)))))


def rank(context: str, spans: np.ndarray, null: list[float], limits: Limits) -> Prediction:
    """Takes a softmax over the best spans and "no answer". A span is [start, end, start logit, end logit]."""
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


def _best_spans(windows: Sequence[WindowLogits], count: int, max_length: int) -> np.ndarray:
    """Returns the `count` best spans that pair one of a window's `count` best starts with one of its best ends.

    They are [spans, 4], best first: start and end characters, start and end logits.
    """
    blocks, waiting, floor = [np.empty((0, 4))], 0, -np.inf
    for window in windows:
        for block in _candidate_spans(window, count, max_length, floor):
            blocks.append(block)
            waiting += len(block)
            if waiting > max(count, _PAIRS_AT_ONCE):
                blocks, waiting = [kept := _best_of(np.concatenate(blocks), count)], 0
                floor = kept[-1, 2:].sum() if len(kept) == count else floor
    return _best_of(np.concatenate(blocks), count)


def _best_of(spans: np.ndarray, count: int) -> np.ndarray:
    """Returns the `count` best spans, without the duplicates that overlapping windows find."""
    spans = spans[np.argsort(-spans[:, 2:].sum(1), kind="stable")]
    places = spans[:, 0].astype(np.int64) << 32 | spans[:, 1].astype(np.int64)
    return spans[np.sort(np.unique(places, return_index=True)[1])[:count]]


def _candidate_spans(window: WindowLogits, count: int, max_length: int, floor: float) -> Iterator[np.ndarray]:
    """Yields blocks of [start, end, start logit, end logit] from a window's top `count` logits, down to `floor`."""
    offsets, (start_logits, end_logits) = window.offsets, window.context_logits.astype(np.float64)
    tokens = np.flatnonzero(offsets[:, 0] < offsets[:, 1])
    starts = tokens[np.argsort(-start_logits[tokens], kind="stable")[:count]]
    ends = tokens[np.argsort(-end_logits[tokens], kind="stable")[:count]]

    def spans(firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
        return np.stack([offsets[firsts, 0], offsets[lasts, 1], start_logits[firsts], end_logits[lasts]], 1)

    has_pair, step = False, max(_PAIRS_AT_ONCE // max(len(ends), 1), 1)
    for first in range(0, len(starts), step):
        some = starts[first : first + step, None]
        is_valid = (some <= ends) & (ends < some + min(max_length, len(offsets)))
        has_pair |= bool(is_valid.any())
        rows, columns = np.nonzero(is_valid & ~(start_logits[some] + end_logits[ends] < floor))
        yield spans(some[rows, 0], ends[columns])
    if not has_pair:  # Single tokens are still an answer.
        yield spans(starts, starts)


def _distinct_spans(context: str, windows: Sequence[WindowLogits], max_length: int, best: Answer) -> Iterator[Answer]:
    """Yields the best span, then the best with another place and text, and so on. `best` scales the probability.

    Each start waits in a heap under a bound on its score, and its spans are looked at only when it comes to the top.
    """
    tokens, texts = _Tokens(windows, max_length), set()
    taken: list[tuple[int, int]] = []
    heap = [(-tokens.bounds[own].max(), tokens.ranks[own[0]], start, own) for start, own in tokens.by_start()]
    heapq.heapify(heap)
    while heap:
        *_, start, own = heapq.heappop(heap)  # `own` has each window's token that begins at the character `start`.
        for first, last in tokens.pairs_from(own, free_until(taken, start)):
            end = int(tokens.ends[last])
            if plain_text(context[start:end]) in texts:
                continue
            start_logit, end_logit = float(tokens.start_logits[first]), float(tokens.end_logits[last])
            key = -(start_logit + end_logit), tokens.ranks[first]
            if heap and key > heap[0][:2]:  # Another start may still do better.
                heapq.heappush(heap, (*key, start, own))
            else:
                insort(taken, (start, end))
                texts.add(plain_text(context[start:end]))
                yield Answer(context[start:end], start, end, start_logit, end_logit, 0).on_the_scale_of(best)
            break


class _Tokens:
    """Concatenates the context tokens of all a question's windows. Each array is [tokens]."""

    def __init__(self, windows: Sequence[WindowLogits], max_length: int) -> None:
        lengths = [len(window.offsets) for window in windows]
        self.starts, self.ends = np.concatenate([window.offsets for window in windows]).T
        logits = [window.context_logits for window in windows]
        self.start_logits, self.end_logits = np.concatenate(logits, 1, dtype=np.float64)
        # No span from a token scores more than it does with the best end in the rest of its window.
        self.bounds = self.start_logits + np.concatenate(
            [np.maximum.accumulate(ends[::-1])[::-1] for _, ends in logits]
        )
        self._window_ends = np.repeat(np.cumsum(lengths), lengths)
        self._steps = np.arange(min(max_length, max(lengths)))
        # Of spans with equal scores, the earlier window's comes first, and then the one with the better start.
        self.ranks = np.argsort(np.lexsort((-self.start_logits, self._window_ends)))

    def by_start(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each character that starts a span, with the tokens that start there, in the order of their ranks."""
        order = np.lexsort((self.ranks, self.starts))
        order = order[(self.starts < self.ends)[order]]
        starts, firsts = np.unique(self.starts[order], return_index=True)
        return zip(starts.tolist(), np.split(order, firsts)[1:], strict=True)

    def pairs_from(self, firsts: np.ndarray, furthest_end: float) -> Iterator[tuple[int, int]]:
        """Yields the best (first, last) token pair for each span end, best first. `firsts` begin at one character."""
        start = self.starts[firsts[0]]
        if furthest_end <= start:
            return
        rows, steps = np.nonzero(self._steps < (self._window_ends[firsts] - firsts)[:, None])
        firsts, lasts = firsts[rows], firsts[rows] + steps
        ends = self.ends[lasts]
        is_valid = (np.maximum(self.starts[lasts], start) < ends) & (ends <= furthest_end)
        firsts, lasts, lengths = firsts[is_valid], lasts[is_valid], ends[is_valid] - start
        scores = self.start_logits[firsts] + self.end_logits[lasts]
        best_by_length = np.full(lengths.max(initial=0) + 1, -np.inf)
        np.maximum.at(best_by_length, lengths, scores)
        best = np.flatnonzero(scores == best_by_length[lengths])
        best = best[np.unique(lengths[best], return_index=True)[1]]
        best = best[np.lexsort((best, -scores[best]))]
        yield from zip(firsts[best].tolist(), lasts[best].tolist(), strict=True)


@dataclass(frozen=True, kw_only=True)
class SpanResults(Results):
    task: str = "extractive"
    candidate_fields = ("text", "start", "end", "start_logit", "end_logit", "probability")

    def new_calibration(self, model: str, data: str) -> Calibration | None:
        found = super().new_calibration(model, data)
        if not (found and self.allow_null):
            return found
        return replace(found, null_threshold=self._fit_threshold(self._fittable))

    def _task_scores(self) -> dict[str, float]:
        return best_thresholds(self._null_curve) if self._null_curve else {}

    def _write_details(self, folder: Path, prefix: str) -> None:
        if self.allow_null:
            odds = {each.id: own.null_odds for each, own in zip(self.examples, self.predictions, strict=True)}
            write_json(folder / f"{prefix}_null_odds.json", odds)

    def _fit_threshold(self, numbers: Sequence[int]) -> float:
        return best_thresholds(self._curve_of(*self._to_fit_on(numbers)))["best_f1_thresh"]

    @cached_property
    def _null_curve(self) -> list[tuple[float, Score]]:
        """Takes in the set's unanswerable copies, as without them the best threshold would be to answer always."""
        has_curve = self.allow_null and not self.is_of_copies
        return self._curve_of(*self._to_fit_on(range(len(self.examples)))) if has_curve else []

    def _curve_of(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> list[tuple[float, Score]]:
        """Scores each question's best span, so that the curve covers thresholds on both sides of the one in use."""
        by_id = {example.id: own for example, own in zip(examples, predictions, strict=True)}
        spans, odds = (
            {id: own.best_span.text for id, own in by_id.items()},
            {id: own.null_odds for id, own in by_id.items()},
        )
        return threshold_curve(examples, spans, odds, self.rules)
