"""Makes windows in which every token of every answer is labelled, for --multi_span."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np

from squad_job.config.groups import TaskSettings
from squad_job.data.examples import Example
from squad_job.data.windows import NO_LABEL, Batcher, Windows
from squad_job.tasks.extractive.windows import (
    SpanWindowing,
    all_answer_tokens,
    cut_question_warnings,
    long_answer_warning,
)

# A stretch is an answer, or several that overlap: the tokens Windows.tokens[first:beyond].
STRETCH = np.dtype([("example", np.int32), ("first", np.int64), ("beyond", np.int64)])
BEGINS, INSIDE = 0, 1  # the rows of a window's tags, and of its logits


@dataclass(frozen=True)
class TaggedWindows(Windows):
    """Holds windows with per-token tags. A row's `start` is above 0 if the window holds any part of an answer."""

    stretches: np.ndarray  # [answers] of STRETCH, in the order of the examples and then of the text
    first_stretches: np.ndarray  # [examples + 1]: each example's first index in `stretches`
    with_overlaps: np.ndarray  # the examples with answers that share a token

    def tags(self, index: int) -> np.ndarray:  # [2, length]
        """Returns whether each token begins an answer, and whether it is in one. The loss ignores any NO_LABEL."""
        example, _, _, context, length, start, _ = self.rows[index].item()
        tags = np.full((2, self.lengths[index]), NO_LABEL, np.float32)
        if start != NO_LABEL:
            own = tags[:, self.context_of(index)[0] :][:, :length]
            own[INSIDE] = 0
            stretches = self.stretches[self.first_stretches[example] : self.first_stretches[example + 1]]
            for _, first, beyond in _overlapping(stretches, context, length).tolist():
                own[:, max(first - context, 0) : beyond - context] = [[0], [1]]
                if first >= context:
                    own[BEGINS, first - context] = 1
        return tags


class TagWindowing(SpanWindowing):
    windows_class = TaggedWindows

    @property
    def identity(self) -> list[object]:
        return [*super().identity, "every span"]

    def make(self, examples: Sequence[Example]) -> TaggedWindows:
        """Makes the usual windows, and adds each example's answers as merged token ranges, from which tags are made."""
        plain = super().make(examples)
        rows, by_example, with_overlaps, longer_than_a_window = plain.rows, [], [], []
        for number, (example, indices) in enumerate(zip(examples, plain.by_example(), strict=True)):
            own = rows[indices.start : indices.stop]
            origin, end = own["context"][0], own["context"][-1] + own["context_length"][-1]
            answers = set(all_answer_tokens(example.answers, plain.spans[origin:end]))
            merged = _merged(answers)
            stretches = np.array([(number, origin + first, origin + beyond) for first, beyond in merged], STRETCH)
            by_example.append(stretches)
            with_overlaps += [number] * (len(merged) < len(answers))
            longer_than_a_window += [number] * any(b - a > own["context_length"][0] for a, b in merged)
            for row in own if merged else ():
                row["start"] = row["end"] = len(_overlapping(stretches, row["context"], row["context_length"])) > 0
        parts = {each.name: getattr(plain, each.name) for each in fields(plain)}
        parts["answers_in_no_window"] = np.array(longer_than_a_window, np.int64)
        return TaggedWindows(
            **parts,
            stretches=np.concatenate(by_example),
            first_stretches=np.cumsum([0, *map(len, by_example)]),
            with_overlaps=np.array(with_overlaps, np.int64),
        )


@dataclass(frozen=True)
class TagBatcher(Batcher):
    windows: TaggedWindows

    def _soft_labels(self, chosen: np.ndarray, count: int) -> np.ndarray:
        labels = np.full((count, 2, self.max_length), NO_LABEL, np.float32)
        for row, tags in zip(labels, map(self.windows.tags, chosen), strict=False):
            row[:, : tags.shape[1]] = tags
        return labels


def _merged(answers: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Merges overlapping (first, last) token spans into [first, end) spans."""
    stretches: list[list[int]] = []
    for first, last in sorted(answers):
        if stretches and first < stretches[-1][1]:
            stretches[-1][1] = max(stretches[-1][1], last + 1)
        else:
            stretches.append([first, last + 1])
    return stretches


def _overlapping(stretches: np.ndarray, first: int, length: int) -> np.ndarray:
    """Returns the spans that share a token with a window's context. They must be sorted and disjoint."""
    return stretches[stretches["beyond"].searchsorted(first, "right") : stretches["first"].searchsorted(first + length)]


def tagged_window_warnings(windows: TaggedWindows, settings: TaskSettings) -> Iterator[str]:
    questions, stretches = len(windows.answer_lengths), windows.stretches
    if too_long := long_answer_warning(stretches["beyond"] - stretches["first"], settings.max_answer_length):
        yield too_long
    if overlapping := len(windows.with_overlaps):
        yield (
            f"{overlapping} of {questions} have answers that overlap. Those are learnt as one span, and scored as "
            "they were given."
        )
    if unfit := len(windows.answers_in_no_window):
        yield (
            f"{unfit} of {questions} have an answer that is longer than a window. It is learnt in pieces, which are "
            "joined again in an answer. Raise --max_seq_length to let the model see it whole."
        )
    counts = np.bincount(stretches["example"], minlength=1)
    if crowded := np.count_nonzero(counts > settings.n_best_size):
        yield (
            f"{crowded} of {questions} have more than --n_best_size {settings.n_best_size} answers. All are learnt and "
            f"scored, but only so many can be found. Use --n_best_size {counts.max()} or more."
        )
    yield from cut_question_warnings(windows, settings)
