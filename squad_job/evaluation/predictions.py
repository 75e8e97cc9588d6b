"""Holds, merges and filters a question's candidate answers, in the form that every task decodes to."""

import math
import string
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import regex

from squad_job.data.documents.document import Passage
from squad_job.data.examples import Span

_EDGES = string.punctuation + string.whitespace
# Modifier letters, such as ー and the tatweel, are left out, as they also serve as dashes.
_LETTER_OR_DIGIT = regex.compile(r"[\p{Cased_Letter}\p{Other_Letter}\p{Number}]")
_strength = attrgetter("strength")
# The scripts that have capitals, and those of India and Sri Lanka, from Devanagari to Sinhala. Others either have no
# spaces or, like Arabic, Hebrew and Korean, attach particles to a word that its answer rightly leaves out.
_LETTER = r"(?:\p{Cased}|(?=\p{L})[\u0900-\u0dff])"
_MARK = r"[\p{M}\u00ad\u200c\u200d]"  # with the soft hyphen and the two joiners
_WORD = regex.compile(rf"(?:{_LETTER}{_MARK}*+|\d(?:[.,](?=\d))?)++")
_LONGEST_WORD = 64  # in characters. A longer run, such as a gene's sequence, is no word.
_LOGITS_PER_BM25 = (
    1.0  # What a span loses for each point by which its passage matches the question worse than the best.
)


@dataclass(frozen=True, slots=True)
class Answer:
    """Holds one candidate. A span's `text` is `context[start:end]`, and "no answer" has no text and no offsets."""

    text: str
    start: int | None
    end: int | None
    start_logit: float
    end_logit: float
    probability: float
    confidence: float | None = None  # once it has been chosen, and if there is a calibration
    document: str | None = None  # if the question was put to documents. The offsets are then in that one's text.
    page: int | None = None

    @property
    def strength(self) -> float:
        """Returns the span's score before the softmax over a question's candidates."""
        return self.start_logit + self.end_logit

    def on_the_scale_of(self, best: "Answer") -> "Answer":
        """Gives a candidate that was left out of the softmax a probability, from its logits' gap to `best`'s."""
        return replace(self, probability=best.probability * math.exp(min(self.strength - best.strength, 0)))

    @property
    def pool(self) -> Hashable:
        """Returns a key that equal answers share: the normalised text, or the position if the text has no words."""
        return plain_text(self.text) if has_words(self.text) else (self.document, self.start, self.text)

    def lies_in(self, context: str) -> bool:
        """Tells whether the offsets hold for this text, as they may be another document's."""
        return self.start is not None and context.startswith(self.text, self.start)

    def located_in(self, passage: Passage) -> "Answer":
        """Names the document and the page of an answer to this passage, and moves its offsets to the whole text."""
        document, shift = passage.document, passage.start
        if not self.text:
            return self
        if self.start is None or self.end is None:  # A generated answer has a page only if it quotes the passage.
            at = document.text.find(self.text, shift, passage.end)
            return replace(self, document=document.name, page=document.page_of(at) if at >= 0 else None)
        start, end = self.start + shift, self.end + shift
        return replace(self, start=start, end=end, document=document.name, page=document.page_of(start))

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

    def with_each_answer(self, change: Callable[[Answer], Answer]) -> "Prediction":
        return replace(self, n_best=[*map(change, self.n_best)], elsewhere=[*map(change, self.elsewhere)])

    def located_in(self, passage: Passage) -> "Prediction":
        """Locates the answers to a passage, and weakens its spans by how much worse it matches than the best one."""
        loss = _LOGITS_PER_BM25 * passage.shortfall

        def moved(answer: Answer) -> Answer:
            half = loss / 2 if answer.text else 0
            weaker = replace(answer, start_logit=answer.start_logit - half, end_logit=answer.end_logit - half)
            return weaker.located_in(passage)

        return replace(self.with_each_answer(moved), null_odds=self.null_odds + loss)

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
        """Returns the best span, or "no answer" if that beats it by more than `threshold`."""
        null = next((answer for answer in self.n_best if not answer.text), None)
        return null if null and self.null_odds > threshold else self.best_span


def distinct(answers: Iterable[Answer], count: int) -> list[Answer]:
    """Keeps the first `count` answers that share neither a place nor a text with an earlier one of their document."""
    kept: dict[tuple[str | None, str], Answer] = {}
    taken: dict[str | None, list[tuple[int, int]]] = defaultdict(list)
    for answer in answers:
        if len(kept) == count:
            break
        if answer.start is not None and (answer.end or 0) > free_until(taken[answer.document], answer.start):
            continue
        if kept.setdefault((answer.document, plain_text(answer.text)), answer) is answer and answer.start is not None:
            insort(taken[answer.document], (answer.start, answer.end or 0))
    return list(kept.values())


def free_until(taken: list[tuple[int, int]], start: int) -> float:
    """Returns the furthest end of a span from `start` that overlaps none of the sorted, disjoint spans `taken`."""
    after = bisect_right(taken, start, key=lambda span: span[1])
    return taken[after][0] if after < len(taken) else math.inf


def has_words(text: str) -> bool:
    """Tells whether a text holds more than punctuation, symbols and spaces."""
    return bool(_LETTER_OR_DIGIT.search(text))


def plain_text(text: str) -> str:
    """Drops case, outer punctuation and a leading article. A text with no words would leave nothing, so it stays."""
    if not has_words(text):
        return text
    return text.casefold().strip(_EDGES).removeprefix("the ").removeprefix("a ").removeprefix("an ")


def softmax(strengths: Sequence[float]) -> list[float]:
    weights = np.exp(np.subtract(strengths, max(strengths)))
    return (weights / weights.sum()).tolist()


def pooled(located: Sequence[Prediction]) -> Prediction:
    """Merges passages' predictions as if they were one context's windows, with one softmax over all candidates."""
    if len(located) == 1:
        return located[0]
    answers = [answer for each in located for answer in each.n_best]
    if all(answer.start is None for answer in answers):  # Generated answers' probabilities are already comparable.
        own = sorted((each.n_best[0] for each in located), key=lambda answer: (not answer.text, -answer.strength))
        return Prediction([answer for answer in own if answer.text] or own[:1], -math.inf if own[0].text else math.inf)

    spans = [answer for answer in answers if answer.text]
    nulls = [answer for answer in answers if not answer.text]
    # Passages without the answer rightly favour "no answer", so take the lowest null score of them all.
    null = [min(nulls, key=_strength)] if len(nulls) == len(located) else []
    null_odds = min(each.null_odds + each.best_span.strength for each in located) - max(map(_strength, spans))
    ranked = sorted(spans + null, key=_strength, reverse=True)
    shares = zip(ranked, softmax([answer.strength for answer in ranked]), strict=True)
    n_best = [replace(answer, probability=share) for answer, share in shares]
    # The extra spans for --top_k stay out of the softmax, or asking for them would change the best one's score.
    further = (answer for each in located for answer in each.elsewhere)
    return Prediction(n_best, null_odds, [answer.on_the_scale_of(n_best[0]) for answer in further])


class WholeWords:
    """Finds a text's words. A hyphen or an apostrophe ends a word, but a number's point or comma does not."""

    def __init__(self, text: str) -> None:
        spans = [word.span() for word in _WORD.finditer(text) if len(word[0]) <= _LONGEST_WORD]
        self._starts, self._ends = np.array([(-1, -1), *spans], np.int32).T

    def around(self, offsets: np.ndarray) -> np.ndarray:  # [tokens, 2]
        """Moves each offset that lies inside a word out to that word's edge. A token with no text stays as it is."""
        first, last = (np.searchsorted(self._starts, offsets) - 1).T  # the last word that begins before each
        starts, ends = offsets.T
        starts = np.where(starts < self._ends[first], self._starts[first], starts)
        widened = np.stack([starts, np.maximum(ends, self._ends[last])], 1)
        return np.where(offsets[:, :1] < offsets[:, 1:], widened, offsets)


def shared_characters(answer: Answer, truth: Span) -> int:
    """Measures the overlap by offsets. The official scorer's substring search is too slow for every candidate."""
    if answer.start is None or answer.end is None or truth.start is None:
        return 0
    return max(min(answer.end, truth.start + len(truth.text)) - max(answer.start, truth.start), 0)
