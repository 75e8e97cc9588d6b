"""Writes `metrics.jsonl`, which has one line for each step that logged anything."""

import json
from functools import partial
from pathlib import Path

from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.background import Background
from squad_job.runtime.files import write_text
from squad_job.tracking.base import RunState, Tracker


class Appender:
    """Appends to a log file without making a step wait for the disk, which may be a shared one."""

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


class JsonlTracker(Tracker):
    _file: Appender | None = None

    def on_train_begin(self, run: RunState) -> None:
        path, owner_file = run.logging_dir / "metrics.jsonl", run.logging_dir / ".run_name"
        owner = owner_file.read_text("utf-8") if owner_file.exists() else "earlier"
        if owner != run.run_name and path.exists():  # Two runs can be given one --logging_dir.
            path.replace(path.with_name(f"metrics.{owner}.jsonl"))
        write_text(owner_file, run.run_name)
        write_text(path, "".join(map(_line, run.history)))
        self._file = Appender(path, run)

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        assert self._file
        self._file.add(_line(run.history[-1]).encode())

    def on_train_end(self, run: RunState) -> None:
        if self._file:
            self._file.close()


def _line(log: Log) -> str:
    return json.dumps({"step": log.step} | log.tags) + "\n"
