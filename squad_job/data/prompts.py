"""Collates prompts and their answers: padded for transformers' own layers, or end to end for ours."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.shapes import LONG_WINDOW, Shape, windows_at_once
from squad_job.data.windows import Batcher

PADDING = -1  # in a batch's targets
_PROMPT_BUCKET, _TARGET_BUCKET = 16, 4
_TARGETS_A_WINDOW, _FEWEST_TARGETS = 16, 64  # that a static shape has room for
# `first` points into Prompts.tokens, where the target follows its prompt. `cut` counts the context's lost characters.
PROMPT_ROW = np.dtype(
    [("first", np.int64), ("prompt_length", np.int32), ("target_length", np.int32), ("cut", np.int32)]
)
UNWRITABLE_ROW = np.dtype([("example", np.int32), ("text", "U64")])


@dataclass(frozen=True)
class Prompts:
    """Holds a prompt and a target for each example that is not left out. An unlabelled one has an empty target."""

    tokens: np.ndarray
    rows: np.ndarray  # [windows] of PROMPT_ROW
    unwritable: np.ndarray = field(default_factory=lambda: np.zeros(0, UNWRITABLE_ROW))  # answers that lose characters
    left_out: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # the numbers of examples

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.rows["prompt_length"] + self.rows["target_length"])

    def loss_terms(self, chosen: np.ndarray) -> int:
        return int(self.rows["target_length"][chosen].sum())

    def prompt_and_target(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        first, prompt_length, target_length, _ = self.rows[index].item()
        both = self.tokens[first : first + prompt_length + target_length]
        return both[:prompt_length], both[prompt_length:]

    def ids_and_types(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the prompt joined to its target, and a type for each token that is 1 in the target."""
        parts = self.prompt_and_target(index)
        return np.concatenate(parts), np.repeat([0, 1], [len(part) for part in parts])


class PromptBatch(NamedTuple):
    """Holds a padded batch as int32 arrays, or as tensors in a step."""

    ids: Any  # [rows, width]: the prompts
    mask: Any  # [rows, width]: 0 for padding
    lengths: Any  # [rows]
    targets: Any  # [rows, target width]


@dataclass(frozen=True)
class PromptBatcher(Batcher):
    """Pads prompts and targets to the longest of their batch. It has no static shapes."""

    pad_on_the_left: bool = field(kw_only=True)  # so that every answer begins in the same column

    def __call__(self, chosen: np.ndarray) -> PromptBatch:
        rows = self.windows.rows[chosen]
        ids, mask = np.zeros((2, len(rows), _padded_width(rows["prompt_length"], _PROMPT_BUCKET)), np.int32)
        targets = np.full((len(rows), _padded_width(rows["target_length"], _TARGET_BUCKET)), PADDING, np.int32)
        for row, index in enumerate(chosen):
            prompt, target = self.windows.prompt_and_target(index)
            place = slice(-len(prompt), None) if self.pad_on_the_left else slice(len(prompt))
            ids[row, place], mask[row, place], targets[row, : len(target)] = prompt, 1, target
        return PromptBatch(ids, mask, mask.sum(1, dtype=np.int32), targets)

    def micro_batches(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        return [[np.sort(group)] for group in self._longest_first(self.windows.lengths[chosen])]

    def evaluation_batches(self) -> list[np.ndarray]:
        return self._longest_first(self.windows.lengths)

    def _longest_first(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Groups windows by length. Long ones get small groups, as transformers' attention takes quadratic memory."""
        order = np.argsort(-lengths, kind="stable")
        return _groups(order, lengths, lambda longest: windows_at_once(self.batch_size, longest**2 // LONG_WINDOW))


def _padded_width(lengths: np.ndarray, size: int) -> int:
    return max(-(-int(lengths.max()) // size), 1) * size


def _groups(order: np.ndarray, lengths: np.ndarray, size_for: Callable[[int], int]) -> list[np.ndarray]:
    """Splits windows, in this order, into groups of at most `size_for(the group's longest length)`."""
    groups: list[list[int]] = []
    longest = 0
    for window, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        longest = max(longest, length)
        if not groups or len(groups[-1]) >= size_for(longest):
            groups.append([])
            longest = length
        groups[-1].append(window)
    return list(map(np.array, groups))


class JoinedBatch(NamedTuple):
    """Holds a batch in which each window is a prompt and then its target. The first five fields are `Batch`'s."""

    ids: Any
    positions: Any
    segments: Any
    offsets: Any
    lengths: Any
    prompt_lengths: Any  # [windows]
    places: Any  # [targets]: the slot before each of the targets' tokens
    targets: Any  # [targets]


@dataclass(frozen=True)
class JoinedBatcher(Batcher):
    """Batches a decoder's windows. A long one counts as several, and one past `max_length` is laid out `flat`."""

    def __post_init__(self) -> None:
        if self.grids:
            widest = self._batch_size_for(self.max_length) * self.max_length  # Memory caps a fused batch's one row too.
            shapes = (
                Shape(min(rows, self._batch_size_for(width)), min(width, widest)) for rows, width in self.grids.shapes
            )
            object.__setattr__(self, "grids", replace(self.grids, shapes=tuple(shapes)))

    def __call__(self, chosen: np.ndarray) -> Any:
        if self.grids and self.windows.lengths[chosen].max() > self.max_length:
            return replace(self, batching="flat", grids=None)(chosen)
        return super().__call__(chosen)

    def micro_batches(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        if self.grids:
            return super().micro_batches(chosen)
        micro_batches = []
        for group in _groups(np.arange(len(chosen)), self.windows.lengths[chosen], self._batch_size_for):
            (lanes,) = super().micro_batches(chosen[group])
            micro_batches.append([group[lane] for lane in lanes])
        return micro_batches

    def evaluation_batches(self) -> list[np.ndarray]:
        """Batches the windows. Those with no static shape keep their order, so a shared context is computed once."""
        lengths = self.windows.lengths
        is_flat = lengths > (self.max_length if self.grids else 0)
        batches = _groups(np.flatnonzero(is_flat), lengths, self._batch_size_for)
        if len(others := np.flatnonzero(~is_flat)):
            in_grids = self.over(replace(self.windows, rows=self.windows.rows[others]))
            batches += [others[chosen] for chosen in Batcher.evaluation_batches(in_grids)]
        return batches

    def one_of_each_shape(self) -> list[Any]:
        if self.grids and self.windows.lengths[0] > self.max_length:
            return [self._collate(np.arange(0), shape, np.arange(0)) for shape in self.grids.batch_shapes]
        return super().one_of_each_shape()

    def _batch_size_for(self, longest: int) -> int:
        return windows_at_once(self.batch_size, longest)

    def _collate(self, chosen: np.ndarray, shape: Shape, offsets: np.ndarray) -> Any:
        ids, is_target, positions, segments = self._per_token(chosen, shape, offsets, pad_id=0)
        per_window = np.zeros((3, self.batch_size if self.grids else len(chosen)), np.int32)
        per_window[:, : len(chosen)] = offsets, self.windows.lengths[chosen], self.windows.rows["prompt_length"][chosen]
        slots = np.flatnonzero(is_target).astype(np.int32)  # Each is predicted from the slot before it.
        padding = (0, self._padded_count(len(slots)) - len(slots))
        targets = np.pad(ids.ravel()[slots], padding, constant_values=PADDING)
        return JoinedBatch._make([ids, positions, segments, *per_window, np.pad(slots - 1, padding), targets])

    def _padded_count(self, targets: int) -> int:
        """Returns the padded number of targets. Unusually long answers get a larger shape, compiled on first use."""
        room = max(_TARGETS_A_WINDOW * self.batch_size, _FEWEST_TARGETS)
        while room < targets:
            room *= 4
        return room if self.grids else targets
