"""Exact and overlap scores of sets of answers, by the rules of MultiSpanQA's official scorer."""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.examples import Example
from squad_job.evaluation.languages import normalised
from squad_job.evaluation.scoring import Score, without_marker


class SpanCounts(NamedTuple):
    """Counts of spans, for one question or summed over many. An empty set counts as the one answer "none"."""

    given: Any
    true: Any
    exact: Any
    given_overlap: Any  # For each given span, the largest share of it that one true span covers.
    true_overlap: Any

    @classmethod
    def of(cls, example: Example, texts: Iterable[str], language: str) -> "SpanCounts":
        given = sorted({normalised(text, language) for text in texts if without_marker(text, example)})
        truths = sorted({normalised(answer.text, language) for answer in example.answers})
        sizes = max(len(given), 1), max(len(truths), 1)
        if not truths or given in ([], [""]):
            return cls(*sizes, *[int(not truths and not any(given))] * 3)
        shared = np.array([_longest_shared(truths, text) for text in given])
        given_lengths, true_lengths = (np.maximum(list(map(len, each)), 1) for each in (given, truths))
        overlaps = float((shared.max(1) / given_lengths).sum()), float((shared.max(0) / true_lengths).sum())
        return cls(*sizes, len({*given} & {*truths}), *overlaps)

    @property
    def score(self) -> Score:
        """Returns whether the whole set is right, and its overlap F1."""
        return Score(float(self.exact == self.given == self.true), float(self.shares()["span_overlap_f1"]))

    def shares(self) -> dict[str, Any]:
        shares: dict[str, Any] = {}
        matches = {"exact": (self.exact, self.exact), "overlap": (self.given_overlap, self.true_overlap)}
        for match, (of_given, of_true) in matches.items():
            precision, recall = of_given / self.given, of_true / self.true
            figures = {"precision": precision, "recall": recall, "f1": harmonic_mean(precision, recall)}
            shares |= {f"span_{match}_{name}": value for name, value in figures.items()}
        return shares


def span_scores(counts: Sequence[SpanCounts]) -> dict[str, float]:
    """Returns the micro-averaged exact and overlap precision, recall and F1, in percent."""
    return {name: 100 * float(share) for name, share in SpanCounts(*np.sum(counts, 0)).shares().items()}


def harmonic_mean(a: Any, b: Any) -> Any:
    return 2 * a * b / (a + b + (a + b == 0))


def _longest_shared(truths: Sequence[str], text: str) -> list[int]:
    """Measures the longest substring shared with each truth. As in the official scorer, difflib's autojunk is on."""
    matcher, sizes = SequenceMatcher(b=text), []
    for truth in truths:
        matcher.set_seq1(truth)
        sizes.append(matcher.find_longest_match().size)
    return sizes
