"""Decides which windows make up each update, their dropout keys, and which rank gets each of them."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from squad_job.config.groups import LengthSettings
from squad_job.errors import InputError

_NO_EPOCH = 2**32 - 1


@dataclass(frozen=True)
class Stream:
    """Orders the windows as an endless stream of shuffled epochs. The order does not depend on the ranks."""

    seed: int
    always: np.ndarray  # the windows that every epoch has
    negatives: np.ndarray = field(default_factory=lambda: np.arange(0))  # Each epoch takes the next few of these.
    negatives_per_epoch: int = 0

    @classmethod
    def of(cls, windows: Any, seed: int, negative_ratio: float | None = None) -> "Stream":
        if negative_ratio is None:
            return cls(seed, np.arange(len(windows)))
        negative, with_answers = np.flatnonzero(windows.are_negative), np.count_nonzero(windows.rows["start"] > 0)
        if not with_answers:
            raise InputError("No training window holds an answer, so --negative_ratio leaves none. Add answers.")
        per_epoch = int(min(round(negative_ratio * with_answers, 6), len(negative)))
        negatives = negative[_shuffled(seed, _NO_EPOCH, len(negative))]
        return cls(seed, np.flatnonzero(~windows.are_negative), negatives, per_epoch)

    @property
    def epoch_size(self) -> int:
        return len(self.always) + self.negatives_per_epoch

    def update(self, number: int, global_batch: int) -> np.ndarray:
        """Returns the indices of the windows of update `number`: the next `global_batch` in the stream."""
        epochs, places = np.divmod(np.arange(number * global_batch, (number + 1) * global_batch), self.epoch_size)
        return np.concatenate([self._at(epoch, places[epochs == epoch]) for epoch in np.unique(epochs)])

    def visited(self, positions: int) -> np.ndarray:
        """Returns the distinct windows in the stream's first `positions`, in the order in which they come."""
        epochs_for_all = -(-len(self.negatives) // self.negatives_per_epoch) if self.negatives_per_epoch else 1
        taken = self.update(0, min(positions, epochs_for_all * self.epoch_size))
        return taken[np.sort(np.unique(taken, return_index=True)[1])]

    def _at(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """Returns the windows at these places of a shuffled epoch, which has `always` and its own turn of negatives."""
        numbers = _shuffled(self.seed, epoch, self.epoch_size)[places]
        windows, further = self.always.take(numbers, mode="clip"), numbers - len(self.always)
        is_negative, already_taken = further >= 0, epoch * self.negatives_per_epoch
        windows[is_negative] = self.negatives.take(further[is_negative] + already_taken, mode="wrap")
        return windows


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    # numpy promises that RandomState's stream never changes, and makes no such promise for Generator.
    return np.random.RandomState([seed, epoch]).permutation(count)


def dropout_keys(update: int, *, global_batch: int, seed: int) -> np.ndarray:
    """Returns a dropout key for each window of an update, as uint32 [global_batch, 2]: SplitMix64 of its position."""
    first = np.uint64(int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], "little"))
    x = np.arange(update * global_batch, (update + 1) * global_batch, dtype=np.uint64) * 0x9E3779B97F4A7C15 + first
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (x ^ (x >> 31)).astype("<u8").view("<u4").reshape(-1, 2)


def deal(windows: np.ndarray, lengths: np.ndarray, shards: int) -> list[np.ndarray]:
    """Splits windows into shards with nearly equal tokens, as the slowest rank sets the pace.

    Each round gives its longest window to the lightest shard. Leftovers, the shortest, go to the first shards.
    """
    ranked = windows[np.argsort(-lengths[windows], kind="stable")]
    if shards == 1:
        return [ranked]
    rounds, spare = np.split(ranked, [len(ranked) - len(ranked) % shards])
    dealt, load = np.empty_like(rounds).reshape(-1, shards), np.zeros(shards, np.int64)
    load[: len(spare)] = lengths[spare]
    for one_each, longest_first in zip(dealt, rounds.reshape(-1, shards), strict=True):
        one_each[np.argsort(load, kind="stable")] = longest_first
        load += lengths[one_each]
    return [np.append(own, spare[number]) if number < len(spare) else own for number, own in enumerate(dealt.T)]


def evaluation_batches(lengths: np.ndarray, batch_size: int, *, padded: bool) -> list[np.ndarray]:
    """Groups windows into batches, alike for any number of ranks. The largest is first, to run out of memory early.

    Padding wants like lengths together. Without it, mixed lengths pack better and make all batches about as large.
    """
    order = np.argsort(-lengths, kind="stable")
    count = -(-len(order) // batch_size)
    return [order[n * batch_size : (n + 1) * batch_size] if padded else order[n::count] for n in range(count)]


@dataclass(frozen=True)
class BatchSplit:
    """Splits a global batch over ranks and micro-batches. If it is `fixed`, the two sizes are the most on any rank."""

    ranks: int
    batch_size: int
    accumulation: int
    fixed: int | None = None

    @classmethod
    def of(cls, settings: LengthSettings, ranks: int) -> "BatchSplit":
        split = cls(
            ranks, settings.per_gpu_batch_size, settings.gradient_accumulation_steps, settings.global_batch_size
        )
        return split.keeping(split.global_batch)

    @property
    def global_batch(self) -> int:
        return self.fixed or self.ranks * self.batch_size * self.accumulation

    @property
    def smallest_micro_batch(self) -> int:
        """Returns the fewest windows in any micro-batch. A rank that has no windows runs none."""
        shares = {self.global_batch // self.ranks, -(-self.global_batch // self.ranks)} - {0}
        return min(share // self._micro_batch_count(share) for share in shares)

    @property
    def as_settings(self) -> dict[str, Any]:
        return {
            "per_gpu_batch_size": self.batch_size,
            "gradient_accumulation_steps": 1 if self.fixed else self.accumulation,
            "global_batch_size": self.fixed,
        }

    def micro_batches_of(self, rank: int, lengths: np.ndarray) -> list[np.ndarray]:
        """Returns this rank's micro-batches, as indices into the `lengths` of an update's windows."""
        share = deal(np.arange(len(lengths)), lengths, self.ranks)[rank]
        return deal(share, lengths, self._micro_batch_count(len(share))) if len(share) else []

    def keeping(self, global_batch: int) -> "BatchSplit":
        """Returns the split of another global batch, in micro-batches no larger than this one's."""
        share = -(-global_batch // self.ranks)
        accumulation = self._micro_batch_count(share)
        split = BatchSplit(self.ranks, -(-share // accumulation), accumulation)
        return replace(split, fixed=global_batch) if self.fixed or split.global_batch != global_batch else split

    def out_of_memory_advice(self) -> str:
        if self.batch_size == 1:
            return "It is down to one window a pass: lower --max_seq_length, or choose a smaller model."
        smaller = replace(self, batch_size=self.batch_size // 2).keeping(self.global_batch)
        flags = f"--per_gpu_batch_size {smaller.batch_size} "
        if smaller.fixed:
            flags += f"--global_batch_size {smaller.fixed}, and no --gradient_accumulation_steps"
        else:
            flags += f"--gradient_accumulation_steps {smaller.accumulation}"
        return f"Run again with {flags}: the global batch stays {self.global_batch}, so it is the same run."

    def _micro_batch_count(self, share: int) -> int:
        return -(-share // self.batch_size)

    def __str__(self) -> str:
        up_to = "" if self.global_batch == self.ranks * self.batch_size * self.accumulation else "up to "
        return (
            f"a global batch of {self.global_batch} windows "
            f"(ranks {self.ranks} x batch {up_to}{self.batch_size} x accumulation {self.accumulation})"
        )
