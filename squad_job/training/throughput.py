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

    def meets_new_graph(self, graphs: set[Hashable]) -> bool:
        new = graphs - self._graphs
        self._graphs |= graphs
        return bool(new)

    def count_step(self, seconds: float, windows: int, tokens: int, *, counts: bool) -> None:
        progress = self._progress
        progress.last_step = [windows, tokens, seconds]
        if counts:
            progress.timed_seconds += seconds
            progress.timed_windows += windows
            progress.timed_tokens += tokens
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
        windows, tokens, seconds = counted if progress.timed_windows else progress.last_step
        return {"windows_per_second": windows / seconds, "tokens_per_second": tokens / seconds}
