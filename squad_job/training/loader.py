"""Gives this rank its batches for each update, and builds the next ones while the device works."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from squad_job.data.order import BatchSplit, Stream, dropout_keys
from squad_job.data.windows import Batcher


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of an update."""

    micro_batches: list[list[tuple[Any, np.ndarray]]]  # each as its lanes: a batch, and its windows' dropout keys
    global_windows: int
    global_tokens: int
    global_loss_terms: int
    staged: Any = None  # the micro-batches as `TrainStep.stage` has sent them to the device

    @classmethod
    def of(cls, batcher: Batcher, chosen: np.ndarray, keys: np.ndarray, mine: Iterable[np.ndarray]) -> "RankBatch":
        """Collates this rank's part of the update's `chosen` windows. Each shard in `mine` indexes `chosen`."""

        def lane(numbers: np.ndarray) -> tuple[Any, np.ndarray]:  # a slice of a micro-batch, with its dropout keys
            batch = batcher(chosen[numbers])
            return batch, np.resize(keys[numbers], (len(batch.lengths), 2))

        built = [
            [lane(shard[each]) for each in lanes] for shard in mine for lanes in batcher.micro_batches(chosen[shard])
        ]
        return cls(built, len(chosen), int(batcher.windows.lengths[chosen].sum()), batcher.windows.loss_terms(chosen))

    @property
    def batches(self) -> list[Any]:
        return [batch for lanes in self.micro_batches for batch, _ in lanes]


class Loader:
    def __init__(self, batcher: Batcher, split: BatchSplit, stream: Stream, *, rank: int, threads: int = 1) -> None:
        self.batcher, self._split, self.stream, self._rank = batcher, split, stream, rank
        self._workers = ThreadPoolExecutor(threads, "loader")
        self._ahead: dict[int, Future[RankBatch]] = {}  # the prefetched batches, by update

    def take(self, update: int) -> RankBatch:
        """Returns the update's batches, and builds them now unless they were prefetched."""
        return self._ahead.pop(update).result() if update in self._ahead else self._build(update)

    def is_prefetched(self, update: int) -> bool:
        return update in self._ahead

    def prefetch(self, update: int, stage: Callable[[RankBatch], RankBatch]) -> None:
        """Builds and stages a later update's batches on a thread."""
        self._ahead[update] = self._workers.submit(lambda: stage(self._build(update)))

    def _build(self, update: int) -> RankBatch:
        split, lengths = self._split, self.batcher.windows.lengths
        chosen = self.stream.update(update, split.global_batch)
        keys = dropout_keys(update, global_batch=split.global_batch, seed=self.stream.seed)
        return RankBatch.of(self.batcher, chosen, keys, split.micro_batches_of(self._rank, lengths[chosen]))
