"""Turns each token's tags into a question's candidate spans, which do not overlap and depend on no threshold."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.windows import Windows
from squad_job.evaluation.predictions import Answer, Prediction, WholeWords
from squad_job.tasks.extractive.decoding import Limits
from squad_job.tasks.multi_span.windows import BEGINS, INSIDE

_MIN_PROBABILITY = 0.001
_SHARE_OF_THE_PEAK = 0.5  # A span grows over neighbouring words with this share of its likeliest word's probability.


class _Words(NamedTuple):
    starts: list[int]  # in characters
    ends: list[int]
    tokens_before: list[int]  # with one more, for the end
    inside: list[float]  # the probability of lying in an answer
    begins: list[bool]  # whether it would be that answer's first word


def decode_sets(
    examples: Sequence[Example], windows: Windows, logits: Sequence[np.ndarray], limits: Limits
) -> list[Prediction]:
    """Returns each question's candidate spans, the likeliest first. A text that occurs several times is given once."""
    predictions, most = [], max(limits.n_best_size, limits.top_k or 0)
    for example, own in zip(examples, windows.by_example(), strict=True):
        offsets, tags = _whole_context(windows, logits, own)
        if limits.align_to_words:
            offsets = WholeWords(example.context).around(offsets)
        spans = _spans_around_peaks(_words_of(example.context, offsets, tags), limits.max_answer_length)
        by_text: dict[str, Answer] = {}
        for probability, start, end in sorted(spans, key=lambda span: -span[0]):
            if len(by_text) == most:
                break
            text, half = example.context[start:end], math.log(probability) / 2
            by_text.setdefault(text, Answer(text, start, end, half, half, probability))
        predictions.append(Prediction(list(by_text.values()), 0.0))
    return predictions


def _whole_context(windows: Windows, logits: Sequence[np.ndarray], own: range) -> tuple[np.ndarray, np.ndarray]:
    """Returns the context's token offsets and logits, averaged over windows, with less weight near a window's edge."""
    firsts, lengths = (windows.rows[name][own.start : own.stop].tolist() for name in ("context", "context_length"))
    offsets = windows.spans[firsts[0] : firsts[-1] + lengths[-1]]
    sums, weights = np.zeros((2, len(offsets))), np.zeros(len(offsets))
    for index, first, length in zip(own, firsts, lengths, strict=True):
        position, place = windows.context_of(index)[0], slice(first - firsts[0], first - firsts[0] + length)
        weight = np.minimum(np.arange(1, length + 1), np.arange(length, 0, -1))
        sums[:, place] += weight * logits[index][:, position : position + length]
        weights[place] += weight
    has_text = offsets[:, 0] < offsets[:, 1]
    return offsets[has_text], (sums / weights)[:, has_text]


def _words_of(context: str, offsets: np.ndarray, logits: np.ndarray) -> _Words:
    """Groups subword tokens into words, each with the probability that it is in an answer, from their mean logit."""
    starts, ends = offsets.T.tolist()
    firsts = [
        number
        for number, (end_before, start) in enumerate(zip([-1, *ends], starts, strict=False))
        if start > end_before or (start == end_before and not all(map(_is_of_a_word, context[start - 1 : start + 1])))
    ]
    edges = [*firsts, len(starts)]
    mean = np.diff(np.append(0, logits[INSIDE].cumsum())[edges]) / np.diff(edges)
    inside = np.maximum(np.exp(-np.logaddexp(0, -mean)), 1e-30)  # a sigmoid that keeps tiny probabilities apart
    word_starts, word_ends = [starts[n] for n in firsts], [ends[n - 1] for n in edges[1:]]
    return _Words(word_starts, word_ends, edges, inside.tolist(), (logits[BEGINS, firsts] > 0).tolist())


def _is_of_a_word(character: str) -> bool:
    return character.isdigit() or character.lower() != character.upper()


def _spans_around_peaks(words: _Words, max_length: int) -> Iterator[tuple[float, int, int]]:
    """Yields (mean probability, start, end) for a span around each peak. The highest peak counts however low it is."""
    inside, before, count = words.inside, words.tokens_before, len(words.inside)
    taken = [False] * count

    def joins_previous(word: int) -> bool:
        """Tells whether a word could be in one span with the word before it."""
        return 0 < word < count and not words.begins[word]

    for place, peak in enumerate(sorted(range(count), key=lambda word: -inside[word])):
        if place and inside[peak] < _MIN_PROBABILITY:
            return
        if taken[peak]:
            continue
        first, beyond, floor = peak, peak + 1, inside[peak] * _SHARE_OF_THE_PEAK
        taken[peak] = True
        if (joins_previous(first) and taken[first - 1]) or (joins_previous(beyond) and taken[beyond]):
            continue  # This word is only on the slope of a higher peak.
        while joins_previous(first) and not taken[first - 1] and inside[first - 1] >= floor:
            if before[beyond] - before[first - 1] > max_length:
                break
            first -= 1
        while joins_previous(beyond) and not taken[beyond] and inside[beyond] >= floor:
            if before[beyond + 1] - before[first] > max_length:
                break
            beyond += 1
        taken[first:beyond] = [True] * (beyond - first)
        yield sum(inside[first:beyond]) / (beyond - first), words.starts[first], words.ends[beyond - 1]
