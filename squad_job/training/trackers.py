"""Finds a run's trackers by name, so that training depends on none of them. They live on rank 0."""

import importlib
from pathlib import Path

from squad_job.config import Config
from squad_job.files import read_json
from squad_job.places import RECORD
from squad_job.training.callbacks import Callback, RunState


class Tracker(Callback):
    """Each module of `tracking` has one. Its constructor raises `InputError` if it is not installed or configured."""

    def require_reachable(self) -> None:
        """Asked before a new run. A resume goes on without the tracker's server rather than wait for it."""

    def wait_until_sent(self) -> None:
        """After every tracker's `on_train_end`, so that they all finish side by side."""


def final_tags(run: RunState) -> dict[str, float]:
    """The exported model's scores, which with --load_best_model_at_end are not the last step's."""
    return {f"final_{name}": run.results[name] for name in ("exact", "f1") if name in run.results}


def output_files(run: RunState) -> dict[str, Path]:
    """Of a finished run, by their names in its folder. That may hold other files too."""
    return {name: run.output_dir / name for name in (*read_json(run.output_dir / RECORD)["files"], RECORD)}


def load_trackers(config: Config) -> dict[str, Tracker]:
    names = ["console", "jsonl", *config.report_to, *(["profile"] if config.profile_steps else [])]
    unwanted = {"none", "mlflow"} if "azureml" in names else {"none"}  # Both would write to the run that Azure started.
    modules = {name: importlib.import_module(f"squad_job.tracking.{name}") for name in names if name not in unwanted}
    return {name: module.TRACKER() for name, module in modules.items()}


def require_reachable(trackers: dict[str, Tracker]) -> None:
    for tracker in trackers.values():
        tracker.require_reachable()
