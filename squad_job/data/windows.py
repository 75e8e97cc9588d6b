"""Holds the windows that an encoder reads, each a question with a stretch of its context, and batches them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.order import evaluation_batches
from squad_job.data.shapes import Grids, Shape, windows_at_once
from squad_job.data.tokens import Frame

# The label of a window whose question nobody has answered, or has an answer that the context lacks.
NO_LABEL = -1
# `question` and `context` point into Windows.tokens. `start` and `end` are positions in the window; 0 is "not here".
WINDOW_ROW = np.dtype(
    [
        ("example", np.int32),
        ("question", np.int64),
        ("question_length", np.int32),
        ("context", np.int64),
        ("context_length", np.int32),
        ("start", np.int32),
        ("end", np.int32),
    ]
)
_PADDED_BUCKET = 64


@dataclass(frozen=True)
class Windows:
    """Holds tokenized windows. Each context is stored once, and a row points at a question and a slice of that."""

    tokens: np.ndarray  # [tokens]: all contexts, then all questions
    spans: np.ndarray  # [context tokens, 2]: character offsets
    rows: np.ndarray  # [windows] of WINDOW_ROW, in the order of the examples
    answer_lengths: np.ndarray  # [examples]: of the first answer in tokens, and 0 for none
    answers_in_no_window: np.ndarray  # the examples whose answers an edge cuts in every window
    cut_questions: np.ndarray  # the examples whose question lost its end
    frame: Frame

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.rows["question_length"] + self.rows["context_length"] + self.frame.size)

    @property
    def are_negative(self) -> np.ndarray:
        """Tells for each window whether it is known to hold no answer."""
        return np.asarray(self.rows["start"] == 0)

    def by_example(self) -> list[range]:
        """Returns the range of each example's windows."""
        bounds = np.searchsorted(self.rows["example"], np.arange(len(self.answer_lengths) + 1)).tolist()
        return list(map(range, bounds, bounds[1:]))

    def loss_terms(self, chosen: np.ndarray) -> int:
        return len(chosen)

    def ids_and_types(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        _, question, question_length, context, context_length, _, _ = self.rows[index].item()
        parts = (
            self.frame.before,
            self.tokens[question : question + question_length],
            self.frame.between,
            self.tokens[context : context + context_length],
            self.frame.after,
        )
        ids = np.concatenate(parts, dtype=np.int32, casting="unsafe")
        return ids, np.repeat(self.frame.types, [len(part) for part in parts])

    def context_of(self, index: int) -> tuple[int, np.ndarray]:
        """Returns the position of the window's first context token, and its context's character spans [tokens, 2]."""
        _, _, question_length, context, context_length, _, _ = self.rows[index].item()
        return self.frame.context_position(question_length), self.spans[context : context + context_length]


class Batch(NamedTuple):
    """Holds a batch as arrays, or as tensors in a step. An unlabelled window of length 0 pads a static shape."""

    ids: Any  # [rows, width]
    types: Any  # [rows, width]
    positions: Any  # [rows, width]: counted from each window's first token
    segments: Any  # [rows, width]: the window's number from 1, and 0 for padding
    offsets: Any  # [windows]: each window's first slot in the flattened grid
    lengths: Any  # [windows]
    starts: Any  # [windows]: labels
    ends: Any  # [windows]
    soft_labels: Any = None  # [windows, 2, max_length]: a teacher's logits, or tags. With neither, their length is 0


@dataclass(frozen=True)
class Batcher:
    """Groups windows into batches of up to `batch_size`. Calling it with their indices collates one."""

    windows: Any  # Windows, or a subclass's own kind
    batching: str
    batch_size: int
    max_length: int
    grids: Grids | None = None  # Without them, each batch has the shape that suits it.
    lane_count: int = 1
    soft_labels: Callable[[int], np.ndarray] | None = None  # a window's [2, length]

    def over(self, windows: Any) -> "Batcher":
        return replace(self, windows=windows)

    def resized(self, batch_size: int, grids: Grids | None) -> "Batcher":
        return replace(self, batch_size=batch_size, grids=grids)

    def micro_batches(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        """Splits windows into micro-batches, and each into non-empty lanes of about equal tokens that run at once."""
        lengths = self.windows.lengths[chosen]
        if self.grids:
            return [[group] for group in self.grids.micro_batches(lengths)]
        lanes: list[list[int]] = [[] for _ in range(min(self.lane_count, len(chosen)))]
        for number in np.argsort(-lengths, kind="stable"):
            min(lanes, key=lambda lane: lengths[lane].sum()).append(number)
        return [[np.array(lane) for lane in lanes]]

    def evaluation_batches(self) -> list[np.ndarray]:
        """Splits all the windows into batches, which are the same for any number of ranks."""
        lengths = self.windows.lengths
        size = windows_at_once(self.batch_size, int(lengths.max(initial=0)))
        while True:
            batches = evaluation_batches(lengths, size, padded=self.batching == "padded")
            if not self.grids:
                return batches
            if len(self.grids.micro_batches(lengths[batches[0]])) == 1:  # If the largest fits, nearly all do.
                return [chosen[group] for chosen in batches for group in self.grids.micro_batches(lengths[chosen])]
            size -= 1

    def __call__(self, chosen: np.ndarray) -> Any:
        return self._collate(chosen, *self._layout(self.windows.lengths[chosen]))

    def one_of_each_shape(self) -> list[Any]:
        """Returns a batch of each shape, to compile with. The last holds the first window, and any other is empty."""
        first = np.array([0])
        if not self.grids:
            return [self(first)]
        *others, last = self.grids.batch_shapes
        return [*(self._collate(first[:0], shape, first[:0]) for shape in others), self._collate(first, last, first)]

    def _layout(self, lengths: np.ndarray) -> tuple[Shape, np.ndarray]:
        """Returns the batch's [rows, width], and each window's offset in the flattened batch."""
        if self.grids:
            return self.grids.place(lengths)
        if self.batching == "flat":
            return Shape(1, int(lengths.sum())), np.cumsum(lengths) - lengths
        width = min(-(-int(lengths.max()) // _PADDED_BUCKET) * _PADDED_BUCKET, self.max_length)
        return Shape(len(lengths), width), np.arange(len(lengths)) * width

    def _collate(self, chosen: np.ndarray, shape: Shape, offsets: np.ndarray) -> Any:
        rows = self.windows.rows[chosen]
        per_window = np.zeros((4, self.batch_size if self.grids else len(chosen)), np.int32)
        per_window[2:] = NO_LABEL
        per_window[:, : len(chosen)] = offsets, self.windows.lengths[chosen], rows["start"], rows["end"]
        per_token = self._per_token(chosen, shape, offsets, self.windows.frame.pad_id)
        return Batch._make([*per_token, *per_window, self._soft_labels(chosen, per_window.shape[1])])

    def _per_token(self, chosen: np.ndarray, shape: Shape, offsets: np.ndarray, pad_id: int) -> np.ndarray:
        """Returns the ids, token types, positions and segments, as [4, rows, width]."""
        ids, types, positions, segments = flat = np.zeros((4, shape.rows * shape.width), np.int32)
        ids[:] = pad_id
        for number, (index, offset) in enumerate(zip(chosen, offsets, strict=True), 1):
            length = self.windows.lengths[index]
            slots = slice(offset, offset + length)
            ids[slots], types[slots] = self.windows.ids_and_types(index)
            positions[slots], segments[slots] = np.arange(length), number
        return flat.reshape(4, *shape)

    def _soft_labels(self, chosen: np.ndarray, count: int) -> np.ndarray:
        labels = np.zeros((count, 2, self.max_length if self.soft_labels else 0), np.float32)
        for row, logits in zip(labels, map(self.soft_labels, chosen) if self.soft_labels else (), strict=False):
            row[:, : logits.shape[1]] = logits
        return labels


def percentile_99(values: list[int]) -> int:
    """Returns the least value that at most 1% exceed, or 0 if there are none."""
    return sorted(values)[-(len(values) // 100) - 1] if values else 0
