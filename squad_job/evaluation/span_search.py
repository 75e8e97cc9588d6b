"""Finds the best spans in a question's windows, without ever holding all of their spans."""

import heapq
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_PAIRS_AT_ONCE = 1 << 18


class WindowLogits(NamedTuple):
    position: int  # of the window's first context token
    offsets: np.ndarray  # [context tokens, 2]: in characters
    logits: np.ndarray  # [2, length]

    @property
    def context_logits(self) -> np.ndarray:  # [2, context tokens]
        return self.logits[:, self.position : self.position + len(self.offsets)]


def best_spans(windows: Sequence[WindowLogits], count: int, max_length: int) -> np.ndarray:
    """Returns the `count` best spans that pair one of a window's `count` best starts with one of its best ends.

    They are [spans, 4], best first: start and end characters, start and end logits.
    """
    blocks, waiting, floor = [np.empty((0, 4))], 0, -np.inf
    for window in windows:
        for block in _pairs(window, count, max_length, floor):
            blocks.append(block)
            waiting += len(block)
            if waiting > max(count, _PAIRS_AT_ONCE):
                blocks, waiting = [kept := _best_of(np.concatenate(blocks), count)], 0
                floor = kept[-1, 2:].sum() if len(kept) == count else floor
    return _best_of(np.concatenate(blocks), count)


def _pairs(window: WindowLogits, count: int, max_length: int, floor: float) -> Iterator[np.ndarray]:
    """Yields a window's candidates a block at a time, leaving out those that score below `floor`."""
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


def _best_of(spans: np.ndarray, count: int) -> np.ndarray:
    """Returns the `count` best spans, without the duplicates that overlapping windows find."""
    spans = spans[np.argsort(-spans[:, 2:].sum(1), kind="stable")]
    places = spans[:, 0].astype(np.int64) << 32 | spans[:, 1].astype(np.int64)
    return spans[np.sort(np.unique(places, return_index=True)[1])[:count]]


class TakenSpans:
    """A sorted set of non-overlapping spans of one text."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []

    def add(self, start: int, end: int) -> None:
        insort(self._spans, (start, end))

    def free_until(self, start: int) -> float:
        """Returns the furthest end of a span from `start` that overlaps none of these."""
        after = bisect_right(self._spans, start, key=lambda span: span[1])
        return self._spans[after][0] if after < len(self._spans) else np.inf


def non_overlapping_spans(
    windows: Sequence[WindowLogits], max_length: int, is_wanted: Callable[[int, int], bool]
) -> Iterator[tuple[int, int, float, float]]:
    """Yields the best wanted span, then the best that overlaps none so far, and so on, as offsets and logits.

    `is_wanted` takes a span's offsets, and may turn false as spans are yielded, but never true again. So each start
    waits in a heap under a bound on its score, and its spans are looked at only when it comes to the top.
    """
    tokens, taken = _Tokens(windows, max_length), TakenSpans()
    heap = [(-tokens.bounds[own].max(), tokens.ranks[own[0]], start, own) for start, own in tokens.by_start()]
    heapq.heapify(heap)
    while heap:
        *_, start, own = heapq.heappop(heap)
        pairs = tokens.pairs_from(own, taken.free_until(start))
        if not (pair := next((pair for pair in pairs if is_wanted(start, tokens.ends[pair[1]])), None)):
            continue
        first, last = pair
        end, logits = int(tokens.ends[last]), (float(tokens.start_logits[first]), float(tokens.end_logits[last]))
        key = -sum(logits), tokens.ranks[first]
        if heap and key > heap[0][:2]:
            heapq.heappush(heap, (*key, start, own))
        else:
            taken.add(start, end)
            yield start, end, *logits


class _Tokens:
    """The context tokens of all windows, end to end. Each array is [tokens]."""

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
        """Yields the best first and last token for each end that one start can reach, best first."""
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
