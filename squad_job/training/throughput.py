"""Windows and tokens a second over all ranks, leaving out tracing, evaluation and saving."""

import time
from collections.abc import Hashable

from squad_job.training.progress import Progress


class Throughput:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._began = time.monotonic() - progress.runtime
        self._graphs: set[Hashable] = set()
        self._mark = (progress.timed_windows, progress.timed_seconds)
        self._last_step = (0, 0, 1.0)

    def count_step(self, seconds: float, windows: int, tokens: int, graphs: set[Hashable]) -> None:
        """A step that meets a new graph spends its time tracing or compiling, and is not counted."""
        progress = self._progress
        self._last_step = (windows, tokens, seconds)
        if graphs <= self._graphs:
            progress.timed_seconds += seconds
            progress.timed_windows += windows
            progress.timed_tokens += tokens
        self._graphs |= graphs
        progress.runtime = time.monotonic() - self._began

    def take_recent_rate(self) -> float:
        (windows, seconds), self._mark = self._mark, (self._progress.timed_windows, self._progress.timed_seconds)
        if self._mark[0] > windows:
            return (self._mark[0] - windows) / (self._mark[1] - seconds)
        return self.rates()["windows_per_second"]

    def rates(self) -> dict[str, float]:
        """Until a step has been counted, the last step is all there is to go by."""
        progress = self._progress
        counted = (progress.timed_windows, progress.timed_tokens, progress.timed_seconds)
        windows, tokens, seconds = counted if progress.timed_windows else self._last_step
        return {"windows_per_second": windows / seconds, "tokens_per_second": tokens / seconds}
