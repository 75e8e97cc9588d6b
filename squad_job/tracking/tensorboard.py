"""TensorBoard scalars, with the settings as text."""

import json
import textwrap
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from squad_job.files import fingerprint
from squad_job.training.callbacks import Callback, Log, RunStart


class Tracker(Callback):
    _path: Path

    def on_train_begin(self, start: RunStart) -> None:
        """Replaces this run's event files with one of its history, so that no step shows twice after a resume."""
        suffix = f"squad_job-{fingerprint(start.run_name)[:8]}"
        start.logging_dir.mkdir(parents=True, exist_ok=True)
        for earlier in start.logging_dir.glob(f"events.out.tfevents.*.{suffix}"):
            earlier.unlink(missing_ok=True)
        now = time.time()
        # A running TensorBoard reads only files that sort after those it has seen.
        self._path = start.logging_dir / f"events.out.tfevents.{now:.6f}.{suffix}"
        # An indented block, so that Markdown leaves the user's paths as they are.
        settings = text_pb("settings", textwrap.indent(json.dumps(start.settings, indent=2), "    "))
        header = [Event(wall_time=now, file_version="brain.Event:2"), Event(wall_time=now, summary=settings)]
        self._append([*header, *map(_event, start.history)])

    def on_log(self, log: Log) -> None:
        self._append([_event(log)])

    def _append(self, events: list[Event]) -> None:
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _event(log: Log) -> Event:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in log.tags.items()]
    return Event(wall_time=log.time, step=log.step, summary=Summary(value=values))
