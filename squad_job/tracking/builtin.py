"""Defines the trackers that need no service, and makes those that the settings ask for."""

import importlib
import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm

from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.background import Background
from squad_job.runtime.files import write_text
from squad_job.runtime.log import progress_bar
from squad_job.tracking.base import RunState, Tracker, held_out_scores

log = logging.getLogger(__name__)

_ON_THE_BAR = {"Loss": "train_loss", "Acc": "train_acc", "EM": "train_exact", "F1": "train_f1"}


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


def load_trackers(report_to: Sequence[str], profile_steps: str | None = None) -> dict[str, Tracker]:
    """Returns the trackers, by the names under which checkpoints hold their states."""
    trackers: dict[str, Tracker] = {"console": ConsoleTracker(), "jsonl": JsonlTracker()}
    # azureml reports through MLflow, so with mlflow too everything would be logged twice.
    unwanted = {"none", "mlflow"} if "azureml" in report_to else {"none"}
    for name in dict.fromkeys(name for name in report_to if name not in unwanted):
        trackers[name] = importlib.import_module(f"{__package__}.services.{name}").TRACKER()
    if profile_steps:
        trackers["profile"] = ProfileTracker()
    return trackers


class ConsoleTracker(Tracker):
    """Shows a progress bar, or log lines where a bar would be noise."""

    _bar: tqdm | None = None

    def on_train_begin(self, run: RunState) -> None:
        if run._shows_bars:
            self._bar = progress_bar("Training", total=run.total_steps, initial=run.step, unit="step")

    def on_step_end(self, run: RunState) -> None:
        if self._bar is not None:
            self._bar.update(run.step - self._bar.n)

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        if self._bar is not None:
            if "train_loss" in metrics:
                shown = {label: f"{metrics[tag]:.3f}" for label, tag in _ON_THE_BAR.items() if tag in metrics}
                self._bar.set_postfix(shown, refresh=False)
            metrics = held_out_scores(metrics)
        if metrics:
            log.info("step=%d %s", run.step, " ".join(f"{tag}={value:.5g}" for tag, value in metrics.items()))

    def on_train_end(self, run: RunState) -> None:
        if self._bar is not None:
            self._bar.close()


class ProfileTracker(Tracker):
    """Traces the steps of --profile_steps, for TensorBoard's Profile tab."""

    def __init__(self) -> None:
        import tensorflow as tf  # A search imports this module, and does without TensorFlow.

        self._profiler, self._step_trace, self._is_profiling = tf.profiler.experimental, ExitStack(), False

    def on_train_begin(self, run: RunState) -> None:
        self._first, self._last = map(int, str(run.config.profile_steps).split(":"))
        if self._first > run.total_steps or self._last <= run.step:
            log.warning("--profile_steps is outside steps %d to %d, which remain", run.step + 1, run.total_steps)
        self.on_step_end(run)

    def on_step_end(self, run: RunState) -> None:
        if not self._first <= run.step + 1 <= self._last:
            self.on_train_end(run)
            return
        if not self._is_profiling:
            self._profiler.start(str(run.logging_dir))
            self._is_profiling = True
        self._step_trace.close()
        self._step_trace.enter_context(self._profiler.Trace("train", step_num=run.step + 1, _r=1))

    def on_train_end(self, run: RunState) -> None:
        if self._is_profiling:
            self._is_profiling = False
            self._step_trace.close()
            self._profiler.stop()
            log.info("The profile is in %s. TensorBoard needs the extra 'profile' to show it", run.logging_dir)
