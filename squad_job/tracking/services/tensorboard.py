"""Writes TensorBoard's events: scalars, the settings and sample answers as text, hparams, and the graph."""

import io
import json
import textwrap
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams.api_pb2 import Status
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData, SessionEndInfo
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from squad_job.config.roles import saved_settings
from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.files import fingerprint
from squad_job.tracking.base import RunState, Tracker, final_tags
from squad_job.tracking.builtin import Appender

_SAMPLE_ANSWERS = 20


class TensorBoardTracker(Tracker):
    _file: Appender

    def on_train_begin(self, run: RunState) -> None:
        """Replaces this run's event files with one of its history, so that no step shows twice after a resume."""
        suffix = f"squad_job-{fingerprint(run.run_name)[:8]}"
        run.logging_dir.mkdir(parents=True, exist_ok=True)
        for earlier in run.logging_dir.glob(f"events.out.tfevents.*.{suffix}"):
            earlier.unlink(missing_ok=True)
        now = time.time()
        # A running TensorBoard reads only files that sort after those it has seen.
        self._file = Appender(run.logging_dir / f"events.out.tfevents.{now:.6f}.{suffix}", run)
        self._append(Event(wall_time=now, file_version="brain.Event:2"))
        self._summarize(0, _text("settings", saved_settings(run.config)))
        self._summarize(0, _text("model_config", run._model_config.to_dict()))
        self._append(*map(_scalars, run.history))
        self._needs_graph = run.config.debug

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        self._append(_scalars(run.history[-1]))
        if self._needs_graph and "epoch" in metrics and (graph := run._step_graph()):  # By now it has been traced.
            self._append(Event(wall_time=time.time(), graph_def=graph.SerializeToString()))
            self._needs_graph = False

    def on_evaluate(self, run: RunState, metrics: dict[str, float]) -> None:
        if "eval_f1" in metrics:
            sample = list(run.answers[:: max(len(run.answers) // _SAMPLE_ANSWERS, 1)][:_SAMPLE_ANSWERS])
            self._summarize(run.step, _text("answers", sample))

    def on_train_end(self, run: RunState) -> None:
        now = time.time()
        settings = {name: v if isinstance(v, int | float) else str(v) for name, v in saved_settings(run.config).items()}
        status = Status.STATUS_SUCCESS if run.status == "finished" else Status.STATUS_FAILURE
        ending = Summary()
        content = HParamsPluginData(session_end_info=SessionEndInfo(status=status, end_time_secs=now))
        ending.value.add(tag=hparams.SESSION_END_INFO_TAG, metadata=hparams.create_summary_metadata(content))
        self._summarize(run.step, hparams_pb(settings, run.run_name), ending, _text("status", run.status))
        self._append(_scalars(Log(run.step, now, final_tags(run))))
        self._file.close()

    def _summarize(self, step: int, *summaries: Summary) -> None:
        self._append(*(Event(wall_time=time.time(), step=step, summary=summary) for summary in summaries))

    def _append(self, *events: Event) -> None:
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        self._file.add(records.getvalue())


def _text(tag: str, value: Any) -> Summary:
    """Makes a text summary as an indented block, so that Markdown leaves the user's text as it is."""
    block = textwrap.indent(json.dumps(value, indent=2, ensure_ascii=False), "    ")
    return text_pb(tag, block.encode(errors="replace"))


def _scalars(log: Log) -> Event:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in log.tags.items()]
    return Event(wall_time=log.time, step=log.step, summary=Summary(value=values))


TRACKER = TensorBoardTracker
