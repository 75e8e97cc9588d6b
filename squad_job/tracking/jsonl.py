"""`metrics.jsonl`: one line for each step that logged anything."""

import json
from pathlib import Path

from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.files import write_text
from squad_job.tracking.appender import Appender
from squad_job.tracking.base import RunState, Tracker


class JsonlTracker(Tracker):
    _path: Path
    _file: Appender | None = None

    def on_train_begin(self, run: RunState) -> None:
        self._path = run.logging_dir / "metrics.jsonl"
        self._rename_other_runs_file(run.run_name)
        write_text(self._path, "".join(map(_line, run.history)))
        self._file = Appender(self._path, run)

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        assert self._file
        self._file.add(_line(run.history[-1]).encode())

    def on_train_end(self, run: RunState) -> None:
        if self._file:
            self._file.close()

    def _rename_other_runs_file(self, run_name: str) -> None:
        """Renames another run's metrics.jsonl, as two runs can be given one --logging_dir."""
        owner_file = self._path.with_name(".run_name")
        owner = owner_file.read_text("utf-8") if owner_file.exists() else "earlier"
        if owner != run_name and self._path.exists():
            self._path.replace(self._path.with_name(f"metrics.{owner}.jsonl"))
        write_text(owner_file, run_name)


def _line(log: Log) -> str:
    return json.dumps({"step": log.step} | log.tags) + "\n"
