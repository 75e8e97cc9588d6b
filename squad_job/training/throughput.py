"""Measures where a run's time goes. Rates cover all ranks, and leave out tracing, evaluation and saving."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from squad_job.runs.checkpoints.progress import Progress
from squad_job.training.loader import RankBatch

Chore = Literal["data_wait", "logging", "saving"]


class Throughput:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._began = time.monotonic() - progress.runtime
        self._seen_phases: set[int] = set()
        self._totals_at_last_log = self._timed_totals  # windows, tokens and seconds

    @property
    def idle_seconds(self) -> float:
        """The time since the last step or log."""
        progress = self._progress
        since_the_log = time.time() - progress.history[-1].time if progress.history else math.inf
        return max(min(time.monotonic() - self._began - progress.runtime, since_the_log), 0)

    def go_on_after(self, seconds: float) -> None:
        """Adds a pause to the runtime, and restarts the clock from the progress, which may now be another rank's."""
        self._progress.runtime += seconds
        self._began, self._totals_at_last_log = time.monotonic() - self._progress.runtime, self._timed_totals

    def is_first_step_of(self, phase: int) -> bool:
        """Notes a step, and tells whether it is this process's first in its phase, which is slow and so not timed."""
        is_first = phase not in self._seen_phases
        self._seen_phases.add(phase)
        return is_first

    @contextmanager
    def held_up_by(self, chore: Chore) -> Iterator[None]:
        """Adds the time that the block takes to the chore's total."""
        began = time.perf_counter()
        yield
        chores = self._progress.chore_seconds
        chores[chore] = chores.get(chore, 0) + time.perf_counter() - began

    def count_step(self, seconds: float, rank_batch: RankBatch, *, timed: bool) -> None:
        progress = self._progress
        progress.last_step = [rank_batch.global_windows, rank_batch.global_tokens, seconds]
        if timed:
            progress.timed_seconds += seconds
            progress.timed_windows += rank_batch.global_windows
            progress.timed_tokens += rank_batch.global_tokens
        progress.slots += sum(batch.ids.size for batch in rank_batch.batches)  # tokens and padding
        progress.filled_slots += sum(int(batch.lengths.sum()) for batch in rank_batch.batches)
        progress.runtime = time.monotonic() - self._began

    def take_tags(self) -> dict[str, float]:
        """Returns the metrics for a log. Its rates cover the steps since the last call."""
        before, self._totals_at_last_log = self._totals_at_last_log, self._timed_totals
        recent = [now - then for now, then in zip(self._totals_at_last_log, before, strict=True)]
        whole = self.summary()
        return {name: whole[name] for name in ("padding_share", "data_wait_seconds")} | self._rates(recent)

    def summary(self) -> dict[str, float]:
        """Returns the whole run's rates, its share of padding, and the seconds that each chore took."""
        progress = self._progress
        return {
            **self._rates(self._timed_totals),
            "padding_share": 1 - progress.filled_slots / progress.slots if progress.slots else 0,
            **{f"{chore}_seconds": progress.chore_seconds.get(chore, 0) for chore in get_args(Chore)},
        }

    @property
    def _timed_totals(self) -> list[float]:
        return [self._progress.timed_windows, self._progress.timed_tokens, self._progress.timed_seconds]

    def _rates(self, counted: list[float]) -> dict[str, float]:
        """Turns windows, tokens and seconds into rates. With none counted, it takes the run's, or the last step's."""
        windows, tokens, seconds = next(c for c in (counted, self._timed_totals, self._progress.last_step) if c[0])
        return {"windows_per_second": windows / seconds, "tokens_per_second": tokens / seconds}
