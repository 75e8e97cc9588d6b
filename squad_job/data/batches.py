"""Lays windows out in a grid of token slots, in the way that each forward pass wants."""

from typing import Any, NamedTuple

import numpy as np

from squad_job.data.windows import NO_LABEL, Windows

_PADDED_BUCKET = 64
_MOST_ROW_COUNTS = 16


class Batch(NamedTuple):
    """int32 arrays, or tensors inside a step. A window of length 0, with no label, only fills out a static shape."""

    ids: Any  # [rows, width]
    types: Any  # [rows, width]
    positions: Any  # [rows, width]: counted from each window's first token
    segments: Any  # [rows, width]: the window's number from 1, and 0 for padding
    offsets: Any  # [windows]: each window's first slot in the flattened grid
    lengths: Any  # [windows]
    starts: Any  # [windows]: labels
    ends: Any  # [windows]


def make_batch(windows: Windows, chosen: np.ndarray, *, batching: str, batch_size: int, max_length: int) -> Batch:
    lengths = windows.lengths[chosen]
    shape, offsets = _LAYOUTS[batching](lengths, batch_size, max_length)
    ids, types, positions, segments = np.zeros((4, shape[0] * shape[1]), np.int32)
    ids[:] = windows.frame.pad_id
    for number, (index, offset, length) in enumerate(zip(chosen, offsets, lengths, strict=True), 1):
        slots = slice(offset, offset + length)
        ids[slots], types[slots] = windows.ids_and_types(index)
        positions[slots] = np.arange(length)
        segments[slots] = number

    rows = windows.rows[chosen]
    per_window = np.zeros((4, batch_size if batching == "packed" else len(chosen)), np.int32)
    per_window[2:] = NO_LABEL
    per_window[:, : len(chosen)] = offsets, lengths, rows["start"], rows["end"]
    return Batch(*(grid.reshape(shape) for grid in (ids, types, positions, segments)), *per_window)


_Layout = tuple[tuple[int, int], np.ndarray]  # the grid's shape, and each window's first slot


def _flat(lengths: np.ndarray, batch_size: int, max_length: int) -> _Layout:
    return (1, int(lengths.sum())), np.cumsum(lengths) - lengths


def _packed(lengths: np.ndarray, batch_size: int, max_length: int) -> _Layout:
    """Best fit, longest first. The row count is rounded up, as XLA compiles once for each shape."""
    used = np.zeros(len(lengths), np.int64)
    offsets = np.empty_like(used)
    for index in np.argsort(-lengths, kind="stable"):
        row = np.argmax(np.where(used + lengths[index] <= max_length, used, -1))
        offsets[index] = row * max_length + used[row]
        used[row] += lengths[index]
    rows = _round_up(np.count_nonzero(used), -(-batch_size // _MOST_ROW_COUNTS))
    return (rows, max_length), offsets


def _padded(lengths: np.ndarray, batch_size: int, max_length: int) -> _Layout:
    width = min(_round_up(int(lengths.max()), _PADDED_BUCKET), max_length)
    return (len(lengths), width), np.arange(len(lengths)) * width


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


_LAYOUTS = {"flat": _flat, "packed": _packed, "padded": _padded}
