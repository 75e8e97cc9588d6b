"""Gives this rank its batches for each update, and builds the next ones while the device works."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from squad_job.data.order import deal, update_windows
from squad_job.training.plan import BatchSplit
from squad_job.training.task import Batches


@dataclass(frozen=True)
class Share:
    """One rank's part of an update."""

    passes: list[list[Any]]  # each in lanes
    global_windows: int
    global_tokens: int
    global_loss_terms: int

    @classmethod
    def of(cls, batcher: Batches, chosen: np.ndarray, mine: Sequence[np.ndarray]) -> "Share":
        tokens, terms = int(batcher.windows.lengths[chosen].sum()), batcher.windows.loss_terms(chosen)
        return cls([batcher.lanes(shard) for shard in mine], len(chosen), tokens, terms)

    @property
    def batches(self) -> list[Any]:
        return [batch for lanes in self.passes for batch in lanes]


class Feed:
    def __init__(self, batcher: Batches, split: BatchSplit, *, seed: int, rank: int) -> None:
        self.batcher, self._split, self._seed, self._rank = batcher, split, seed, rank
        self._worker = ThreadPoolExecutor(1, "feed")
        self._ahead: dict[int, Future[Share]] = {}

    def take(self, update: int) -> Share:
        share = self._ahead[update].result() if update in self._ahead else self._build(update)
        self._ahead = {update + 1: self._worker.submit(self._build, update + 1)}
        return share

    def _build(self, update: int) -> Share:
        split, lengths = self._split, self.batcher.windows.lengths
        chosen = update_windows(update, global_batch=split.global_batch, window_count=len(lengths), seed=self._seed)
        mine = deal(chosen, lengths, split.ranks * split.accumulation)[self._rank :: split.ranks]
        return Share.of(self.batcher, chosen, list(mine))
