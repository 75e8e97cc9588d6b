"""Makes the trackers that the settings ask for."""

import importlib
from collections.abc import Sequence

from squad_job.tracking.base import Tracker
from squad_job.tracking.console import ConsoleTracker
from squad_job.tracking.jsonl import JsonlTracker


def load_trackers(report_to: Sequence[str], profile_steps: str | None = None) -> dict[str, Tracker]:
    """Returns the trackers, by the names under which checkpoints hold their states."""
    trackers: dict[str, Tracker] = {"console": ConsoleTracker(), "jsonl": JsonlTracker()}
    # azureml reports through MLflow, so with mlflow too everything would be logged twice.
    unwanted = {"none", "mlflow"} if "azureml" in report_to else {"none"}
    for name in dict.fromkeys(name for name in report_to if name not in unwanted):
        trackers[name] = importlib.import_module(f"{__package__}.services.{name}").TRACKER()
    if profile_steps:
        from squad_job.tracking.profile import ProfileTracker  # It imports TensorFlow, which a search does without.

        trackers["profile"] = ProfileTracker()
    return trackers
