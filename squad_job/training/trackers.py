"""Finds a run's trackers by name, so that training depends on none of them. They live on rank 0."""

import importlib

from squad_job.config import Config
from squad_job.training.callbacks import Callback


class Tracker(Callback):
    """Each module of `tracking` has one. Its constructor raises `InputError` if it is not installed or configured."""

    def require_reachable(self) -> None:
        """Asked before a new run. A resume goes on without the tracker's server rather than wait for it."""


def load_trackers(config: Config) -> dict[str, Tracker]:
    names = ["console", "jsonl", *config.report_to, *(["profile"] if config.profile_steps else [])]
    unwanted = {"none", "mlflow"} if "azureml" in names else {"none"}  # Both would write to the run that Azure started.
    modules = {name: importlib.import_module(f"squad_job.tracking.{name}") for name in names if name not in unwanted}
    return {name: module.TRACKER() for name, module in modules.items()}
