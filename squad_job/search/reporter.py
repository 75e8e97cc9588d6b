"""Defines the callback through which a trial reports to its search, and is pruned."""

import os
import queue
import signal
import time
from pathlib import Path

from squad_job.errors import InputError
from squad_job.platforms.link import Link
from squad_job.runtime import watchdog
from squad_job.tracking.base import Callback, RunState
from squad_job.training.cadence import Cadence

_FEWEST_INTERVALS = 5


class Reporter(Callback):
    """Saves and evaluates the run at intervals, sends the search the score, and waits for permission to go on."""

    def __init__(self, link: Link, metric: str) -> None:
        self._link, self._metric = link, metric
        self._permission: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_disconnected = False

    def listen(self) -> None:
        self._link.receive()  # The search's first call for a report.
        while self._link.receive():
            self._permission.put(None)
        self._is_disconnected = True
        os.kill(os.getpid(), signal.SIGTERM)  # The trial is pruned, or the search has died.
        self._permission.put(None)

    def on_step_end(self, run: RunState) -> None:
        if _is_report_step(run):
            run.request_save()
            if not _depends_on_evaluations(run):
                run.request_evaluation()

    def on_save(self, run: RunState, folder: Path) -> None:
        """Does nothing, but defining it makes the run wait for each checkpoint, which the search may copy."""

    def on_evaluate(self, run: RunState, metrics: dict[str, float]) -> None:
        if "eval_f1" in metrics and self._metric not in metrics and not self._metric.startswith("val_"):
            raise InputError(f"--metric is {self._metric}, but an evaluation gives {', '.join(metrics)}.")
        if run.rank == 0 and _is_report_step(run) and self._metric in metrics and not self._is_disconnected:
            self._link.send(
                {"step": run.step, "percent": 100 * run.step // run.total_steps, "value": metrics[self._metric]}
            )
            while self._permission.empty():
                watchdog.progress()
                time.sleep(0.02)
            self._permission.get()


def _depends_on_evaluations(run: RunState) -> bool:
    """Tells whether evaluations affect the run. Extra ones would then make a trial differ from its config's run."""
    return bool(run.config.early_stopping_patience or run.config.load_best_model_at_end)


def _is_report_step(run: RunState) -> bool:
    """Tells whether to report at this step: at the run's own frequency, or at each fifth of a run too short for it."""
    config, step, total = run.config, run.step, run.total_steps
    if _depends_on_evaluations(run):
        return step < total and step % Cadence.of(config).evaluate == 0
    every = config.evaluate_frequency or config.validate_frequency or total
    if config.evaluate_frequency or every * _FEWEST_INTERVALS <= total:
        return step < total and step % every == 0
    return step < total and _FEWEST_INTERVALS * step // total > _FEWEST_INTERVALS * (step - 1) // total
