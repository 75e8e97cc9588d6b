"""Adds to a log file without making a step wait for the disk, which may be a shared one."""

from functools import partial
from pathlib import Path

from squad_job.runtime.background import Background
from squad_job.tracking.base import RunState


class Appender:
    def __init__(self, path: Path, run: RunState) -> None:
        self._path, self._writing = path, Background("logging")
        self._at_once, self._require_not_taken_over = not run._logs_may_lag, run._require_not_taken_over

    def add(self, content: bytes) -> None:
        """Appends `content`, in the background if logs may lag. It raises the error of any earlier write."""
        self._writing.start(partial(self._write, content))
        if self._at_once or self._writing.has_failed:
            self._writing.wait()

    def close(self) -> None:
        self._writing.close()
        self._writing.wait()

    def _write(self, content: bytes) -> None:
        self._require_not_taken_over()
        with self._path.open("ab") as file:
            file.write(content)
