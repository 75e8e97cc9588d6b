"""Chooses the few static batch shapes that XLA compiles for, and packs windows into them."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from squad_job.data.order import deal

LONG_WINDOW = 512  # Beyond this many tokens, a window's memory is worth saving at some cost in time.
_WIDTH_STEPS = 12  # narrower rows to try
_SLOT_STEP = 64  # of a single row's width
_SAMPLE_WINDOWS, _MOST_RANKS_TRIED = 1 << 15, 8
# Costs are in slots, and come from `make bench-gpu-model`.
_BREAK_EVEN_WIDTH = 1200  # at which a slot's unfused attention costs as much as all the rest
_COST_OF_A_PASS = 300
_COST_OF_COMPILING = 1_500_000  # about what an H100 does in the seconds that a further shape adds to the start


class Shape(NamedTuple):
    rows: int
    width: int


@dataclass(frozen=True)
class Grids:
    shapes: tuple[Shape, ...]  # The last is wide enough for any window.
    shared_rows: bool  # whether a row holds several windows
    joins_rows: bool = False  # Windows that fit a shape then lie end to end, in one row that has all its slots.

    @property
    def batch_shapes(self) -> list[Shape]:
        return [Shape(1, rows * width) if self.joins_rows else Shape(rows, width) for rows, width in self.shapes]

    def place(self, lengths: np.ndarray) -> tuple[Shape, np.ndarray]:
        """Returns the first static shape that holds the windows, and each one's offset in the flattened batch."""
        for shape, of_batch in zip(self.shapes, self.batch_shapes, strict=True):
            if lengths.max() <= shape.width:
                rows, columns = _best_fit(lengths, shape.width, self.shared_rows)
                if rows.max() < shape.rows:
                    return of_batch, np.cumsum(lengths) - lengths if self.joins_rows else rows * shape.width + columns
        raise AssertionError("These windows need several passes.")

    def micro_batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Splits the windows' indices into micro-batches that each fit the largest shape. Usually there is one."""
        largest = self.shapes[-1]
        groups = _best_fit(lengths, largest.width, self.shared_rows)[0] // largest.rows
        return [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]


def windows_at_once(batch_size: int, longest: int) -> int:
    """Returns how many windows a batch takes. A long window counts as several, so one batch size suits any length."""
    return max(batch_size * LONG_WINDOW // max(longest, LONG_WINDOW), 1)


def evaluation_grids(batch_size: int, max_length: int, *, shared_rows: bool) -> Grids:
    """Returns one shape that suits any data, so that it can be compiled before the data is read."""
    windows = windows_at_once(batch_size, max_length)
    return Grids((Shape(-(-windows // 2) if shared_rows else windows, max_length),), shared_rows)


def training_grids(
    lengths: np.ndarray, *, batch_size: int, ranks: int, passes: float, max_length: int, shared_rows: bool
) -> Grids:
    """Chooses the static [rows, width] shapes that are cheapest for `passes` micro-batches of windows like these."""
    ranks = min(ranks, _MOST_RANKS_TRIED)
    samples = _sample_batches(lengths, batch_size, ranks)

    def rows_needed(width: int) -> np.ndarray:  # [updates]: the slowest rank sets the pace.
        fits = samples.max(1) <= width
        rows = np.where(fits, batch_size, np.inf)
        if shared_rows and batch_size > 1:
            rows[fits] = [_best_fit(each, width, shared_rows)[0].max() + 1 for each in samples[fits]]
        return rows.reshape(-1, ranks).max(1)

    widths = {min(-(-max_length * step // (8 * _WIDTH_STEPS)) * 8, max_length) for step in range(1, _WIDTH_STEPS + 1)}
    needed = {width: rows_needed(width) for width in sorted(widths)}
    candidates = [Shape(int(rows), width) for width in needed for rows in np.unique(needed[width]) if rows < np.inf]
    passes_needed = {shape: np.ceil(needed[shape.width] / shape.rows) for shape in candidates}
    costs = {shape: shape.rows * shape.width * (1 + shape.width / _BREAK_EVEN_WIDTH) for shape in candidates}
    return Grids(_cheapest(passes_needed, costs, passes, max_length), shared_rows)


def one_row_grids(lengths: np.ndarray, *, batch_size: int, ranks: int, passes: float, max_length: int) -> Grids:
    """Chooses the cheapest widths for batches that are one row of windows, end to end."""
    ranks = min(ranks, _MOST_RANKS_TRIED)
    needed = _sample_batches(lengths, batch_size, ranks).sum(1).reshape(-1, ranks).max(1)
    widths = np.unique(-(-np.append(needed, max_length) // _SLOT_STEP) * _SLOT_STEP).tolist()
    passes_needed = {Shape(1, width): np.ceil(needed / width) for width in widths}
    shapes = _cheapest(passes_needed, {shape: shape.width for shape in passes_needed}, passes, max_length)
    return Grids(shapes, shared_rows=True, joins_rows=True)


def _sample_batches(lengths: np.ndarray, batch_size: int, ranks: int) -> np.ndarray:
    """Returns the lengths of some random updates' windows, as [updates * ranks, batch_size]."""
    updates = max(_SAMPLE_WINDOWS // (ranks * batch_size), 32)
    drawn = np.random.RandomState(0).randint(len(lengths), size=(updates, ranks * batch_size))
    return lengths[np.array([shard for windows in drawn for shard in deal(windows, lengths, ranks)])]


def _cheapest(
    passes_needed: Mapping[Shape, np.ndarray], slot_costs: Mapping[Shape, float], passes: float, max_length: int
) -> tuple[Shape, ...]:
    """Picks the one or two shapes that make a run of `passes` micro-batches cheapest, compilation included.

    `passes_needed[shape]` is the number of micro-batches of that shape that each sampled update would take.
    """
    cost = {shape: of_slots + _COST_OF_A_PASS for shape, of_slots in slot_costs.items()}
    totals: dict[tuple[Shape, ...], float] = {}
    for large in (shape for shape in cost if shape.width >= max_length):
        alone = passes_needed[large] * cost[large]
        totals[large,] = alone.mean() * passes
        for small in (shape for shape in cost if cost[shape] < cost[large]):
            together = np.where(passes_needed[small] <= 1, cost[small], alone)
            totals[small, large] = together.mean() * passes + _COST_OF_COMPILING
    return min(totals, key=totals.__getitem__)


def _best_fit(lengths: np.ndarray, width: int, shared_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """Packs windows into rows, longest first, each into the fullest row with room. Returns their rows and columns."""
    if not shared_rows:
        return np.arange(len(lengths)), np.zeros(len(lengths), np.int64)
    rows, columns = np.zeros((2, len(lengths)), np.int64)
    spaces: list[tuple[int, int]] = []  # each row's free slots and its number, in order
    for window, length in sorted(enumerate(lengths.tolist()), key=lambda each: -each[1]):
        tightest = bisect.bisect_left(spaces, (length,))
        free, row = spaces.pop(tightest) if tightest < len(spaces) else (width, len(spaces))
        rows[window], columns[window] = row, width - free
        bisect.insort(spaces, (free - length, row))
    return rows, columns
