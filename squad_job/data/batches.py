"""Collates windows into batches: flat, packed or padded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.order import evaluation_batches
from squad_job.data.shapes import Grids, Shape, windows_at_once
from squad_job.data.windows import NO_LABEL, Windows

_PADDED_BUCKET = 64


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
    """Makes batches of up to `batch_size` of these windows."""

    windows: Windows
    batching: str
    batch_size: int
    max_length: int
    grids: Grids | None = None  # Without them, each batch has the shape that suits it.
    lane_count: int = 1
    soft_labels: Callable[[int], np.ndarray] | None = None  # a window's [2, length]

    def over(self, windows: Windows) -> "Batcher":
        return replace(self, windows=windows)

    def resized(self, batch_size: int, grids: Grids | None) -> "Batcher":
        return replace(self, batch_size=batch_size, grids=grids)

    def passes(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        """Splits windows into micro-batches, and each into non-empty lanes of about equal tokens that run at once."""
        lengths = self.windows.lengths[chosen]
        if self.grids:
            return [[group] for group in self.grids.passes(lengths)]
        lanes: list[list[int]] = [[] for _ in range(min(self.lane_count, len(chosen)))]
        for number in np.argsort(-lengths, kind="stable"):
            min(lanes, key=lambda lane: lengths[lane].sum()).append(number)
        return [[np.array(lane) for lane in lanes]]

    def evaluation_batches(self) -> list[np.ndarray]:
        lengths = self.windows.lengths
        size = windows_at_once(self.batch_size, int(lengths.max(initial=0)))
        while True:
            batches = evaluation_batches(lengths, size, padded=self.batching == "padded")
            if not self.grids:
                return batches
            if len(self.grids.passes(lengths[batches[0]])) == 1:  # The others are smaller, and nearly always fit too.
                return [chosen[group] for chosen in batches for group in self.grids.passes(lengths[chosen])]
            size -= 1

    def __call__(self, chosen: np.ndarray) -> Batch:
        return self._collate(chosen, *self._layout(self.windows.lengths[chosen]))

    def one_of_each_shape(self) -> list[Batch]:
        """Returns a batch of each shape, to compile with. The last holds the first window, and any other is empty."""
        first = np.array([0])
        if not self.grids:
            return [self(first)]
        *others, last = self.grids.batch_shapes
        return [*(self._collate(first[:0], shape, first[:0]) for shape in others), self._collate(first, last, first)]

    def _layout(self, lengths: np.ndarray) -> tuple[Shape, np.ndarray]:
        if self.grids:
            return self.grids.place(lengths)
        if self.batching == "flat":
            return Shape(1, int(lengths.sum())), np.cumsum(lengths) - lengths
        width = min(-(-int(lengths.max()) // _PADDED_BUCKET) * _PADDED_BUCKET, self.max_length)
        return Shape(len(lengths), width), np.arange(len(lengths)) * width

    def _collate(self, chosen: np.ndarray, shape: Shape, offsets: np.ndarray) -> Batch:
        windows, lengths = self.windows, self.windows.lengths[chosen]
        ids, types, positions, segments = np.zeros((4, shape.rows * shape.width), np.int32)
        ids[:] = windows.frame.pad_id
        for number, (index, offset, length) in enumerate(zip(chosen, offsets, lengths, strict=True), 1):
            slots = slice(offset, offset + length)
            ids[slots], types[slots] = windows.ids_and_types(index)
            positions[slots] = np.arange(length)
            segments[slots] = number

        rows = windows.rows[chosen]
        per_window = np.zeros((4, self.batch_size if self.grids else len(chosen)), np.int32)
        per_window[2:] = NO_LABEL
        per_window[:, : len(chosen)] = offsets, lengths, rows["start"], rows["end"]
        grids = (grid.reshape(shape) for grid in (ids, types, positions, segments))
        return Batch._make([*grids, *per_window, self._soft_labels(chosen, per_window.shape[1])])

    def _soft_labels(self, chosen: np.ndarray, count: int) -> np.ndarray:
        labels = np.zeros((count, 2, self.max_length if self.soft_labels else 0), np.float32)
        for row, logits in zip(labels, map(self.soft_labels, chosen) if self.soft_labels else (), strict=False):
            row[:, : logits.shape[1]] = logits
        return labels
