"""Lays windows out in a grid of token slots, in the way that each forward pass wants."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.windows import NO_LABEL, Windows

_PADDED_BUCKET = 64
_TRIAL_BATCHES = 256
_ROW_QUANTILES = (0.05, 0.2, 0.4, 0.6, 0.8, 0.93, 1)
_Layout = tuple[tuple[int, int], np.ndarray]  # the grid's shape, and each window's first slot


class Batch(NamedTuple):
    """Arrays, or tensors inside a step. A window of length 0, with no label, only fills out a static shape."""

    ids: Any  # [rows, width]
    types: Any  # [rows, width]
    positions: Any  # [rows, width]: counted from each window's first token
    segments: Any  # [rows, width]: the window's number from 1, and 0 for padding
    offsets: Any  # [windows]: each window's first slot in the flattened grid
    lengths: Any  # [windows]
    starts: Any  # [windows]: labels
    ends: Any  # [windows]
    soft_labels: Any = None  # [windows, 2, max_length]: a teacher's logits. With no teacher, their length is 0


@dataclass(frozen=True)
class Batcher:
    """Makes batches of up to `batch_size` of these windows."""

    windows: Windows
    batching: str
    batch_size: int
    max_length: int
    lane_count: int = 1
    soft_labels: Callable[[int], np.ndarray] | None = None  # a window's [2, length]

    def lanes(self, chosen: np.ndarray) -> list[Batch]:
        """The batch in parts of about equal tokens, which can run side by side. None is empty."""
        order = np.argsort(-self.windows.lengths[chosen], kind="stable")
        lanes: list[list[int]] = [[] for _ in range(min(self.lane_count, len(chosen)))]
        for index in chosen[order]:
            min(lanes, key=lambda lane: self.windows.lengths[lane].sum()).append(index)
        return [self(np.array(lane)) for lane in lanes]

    def __call__(self, chosen: np.ndarray) -> Batch:
        windows, lengths = self.windows, self.windows.lengths[chosen]
        shape, offsets = {"flat": self._flat, "packed": self._packed, "padded": self._padded}[self.batching](lengths)
        ids, types, positions, segments = np.zeros((4, shape[0] * shape[1]), np.int32)
        ids[:] = windows.frame.pad_id
        for number, (index, offset, length) in enumerate(zip(chosen, offsets, lengths, strict=True), 1):
            slots = slice(offset, offset + length)
            ids[slots], types[slots] = windows.ids_and_types(index)
            positions[slots] = np.arange(length)
            segments[slots] = number

        rows = windows.rows[chosen]
        per_window = np.zeros((4, self.batch_size if self.batching == "packed" else len(chosen)), np.int32)
        per_window[2:] = NO_LABEL
        per_window[:, : len(chosen)] = offsets, lengths, rows["start"], rows["end"]
        grids = (grid.reshape(shape) for grid in (ids, types, positions, segments))
        return Batch._make([*grids, *per_window, self._soft_labels(chosen, per_window.shape[1])])

    def _soft_labels(self, chosen: np.ndarray, count: int) -> np.ndarray:
        labels = np.zeros((count, 2, self.max_length if self.soft_labels else 0), np.float32)
        for row, logits in zip(labels, map(self.soft_labels, chosen) if self.soft_labels else (), strict=False):
            row[:, : logits.shape[1]] = logits
        return labels

    def one_of_each_shape(self) -> list[Batch]:
        """Of `packed`, each with a single window."""
        first, grids = replace(self, soft_labels=None)(np.array([0])), Batch._fields[:4]
        first = first._replace(soft_labels=self._soft_labels(np.array([], int), self.batch_size))
        return [
            first._replace(**{name: np.pad(getattr(first, name)[:1], ((0, rows - 1), (0, 0))) for name in grids})
            for rows in self._row_counts
        ]

    def _flat(self, lengths: np.ndarray) -> _Layout:
        return (1, int(lengths.sum())), np.cumsum(lengths) - lengths

    def _packed(self, lengths: np.ndarray) -> _Layout:
        needed, offsets = _best_fit(lengths, self.max_length)
        return (next(rows for rows in self._row_counts if rows >= needed), self.max_length), offsets

    def _padded(self, lengths: np.ndarray) -> _Layout:
        width = min(-(-int(lengths.max()) // _PADDED_BUCKET) * _PADDED_BUCKET, self.max_length)
        return (len(lengths), width), np.arange(len(lengths)) * width

    @cached_property
    def _row_counts(self) -> list[int]:
        """XLA compiles once for each, so there are few: those that this data mostly needs, and the worst case."""
        drawn = np.random.RandomState(0).choice(self.windows.lengths, (_TRIAL_BATCHES, self.batch_size))
        needed = [_best_fit(lengths, self.max_length)[0] for lengths in drawn]
        return sorted({*np.quantile(needed, _ROW_QUANTILES, method="higher").tolist(), self.batch_size})


def _best_fit(lengths: np.ndarray, width: int) -> tuple[int, np.ndarray]:
    """Packs windows into rows, longest first. Returns the number of rows, and each window's first slot."""
    used = np.zeros(len(lengths), np.int64)
    offsets = np.empty_like(used)
    for index in np.argsort(-lengths, kind="stable"):
        row = np.argmax(np.where(used + lengths[index] <= width, used, -1))
        offsets[index] = row * width + used[row]
        used[row] += lengths[index]
    return np.count_nonzero(used), offsets
