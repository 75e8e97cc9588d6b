"""Reports to MLflow, at MLFLOW_TRACKING_URI."""

import json
import logging
import os
import posixpath
import re
import time
from collections.abc import Sequence
from typing import Any

from squad_job.errors import InputError, first_line
from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.plugins import import_extra
from squad_job.runtime.secrets import without_secrets
from squad_job.tracking.base import RunState, final_tags, output_files
from squad_job.tracking.remote import RemoteTracker, settings_of

_DEFAULTS = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # stdout is for results.
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Its own retries take minutes. We try again at the next log.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


class MlflowTracker(RemoteTracker):
    longest_value, metrics_at_once = 6000, 1000

    def __init__(self) -> None:
        for variable, value in _DEFAULTS.items():
            os.environ.setdefault(variable, value)
        self._mlflow = mlflow = import_extra("mlflow", self.name, f"--report_to {self.name}")
        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
        if not mlflow.is_tracking_uri_set():
            raise InputError("--report_to mlflow needs MLFLOW_TRACKING_URI. Set it to your server's address.")
        try:
            given_tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}"))
            self._tags = {key: str(value) for key, value in given_tags.items()}
        except (ValueError, AttributeError):
            raise InputError('MLFLOW_TAGS is not a JSON object. Set it to one, such as {"team": "qa"}.') from None
        if parent := os.environ.get("SQUAD_JOB_PARENT_RUN_ID"):  # of a search's trials
            self._tags["mlflow.parentRunId"] = parent
        active = mlflow.active_run()
        self._callers_run = active.info.run_id if active else None  # The caller must end that one.
        self._given_run = self._callers_run or os.environ.get("MLFLOW_RUN_ID")
        self._logged: set[tuple[str, int, float]] = set()

    def require_reachable(self) -> None:
        try:
            client = self._mlflow.MlflowClient()
            client.get_run(self._given_run) if self._given_run else self._experiment(client)
        except Exception as error:  # Its stores and plug-ins raise all kinds.
            raise InputError(
                f"Cannot use MLflow ({without_secrets(first_line(error))[:300]}). Check MLFLOW_TRACKING_URI and its "
                f"credentials, or drop {self.name} from --report_to."
            ) from None

    def connect(self, run: RunState) -> None:
        self._client = client = self._mlflow.MlflowClient()
        self.run_id = self._given_run or self._if_active(self.run_id)
        if self.run_id is None:
            created = client.create_run(self._experiment(client), tags=self._tags, run_name=run.run_name)
            self.run_id = created.info.run_id
        client.update_run(self.run_id, status="RUNNING")
        on_server = client.get_run(self.run_id).data
        self._logged = {
            (m.key, m.step, m.value) for key in on_server.metrics for m in client.get_metric_history(self.run_id, key)
        }
        # A parameter cannot be changed, and a resume may have changed a setting.
        values = {_key(name): str(value)[: self.longest_value] for name, value in settings_of(run).items()}
        params = [self._mlflow.entities.Param(*item) for item in values.items() if item[0] not in on_server.params]
        client.log_batch(self.run_id, params=params, synchronous=True)  # It sends them 100 at a time.

    def send(self, logs: Sequence[Log]) -> None:
        metrics = [
            self._mlflow.entities.Metric(_key(tag), value, int(log.time * 1000), log.step)
            for log in logs
            for tag, value in log.tags.items()
            if (_key(tag), log.step, value) not in self._logged
        ]
        for first in range(0, len(metrics), self.metrics_at_once):
            self._client.log_batch(self.run_id, metrics=metrics[first : first + self.metrics_at_once], synchronous=True)

    def upload(self, run: RunState) -> None:
        for name, path in output_files(run).items():
            self._client.log_artifact(self.run_id, str(path), posixpath.dirname(f"model/{name}"))

    def finish(self, run: RunState) -> None:
        self.send([Log(run.step, time.time(), final_tags(run))])
        if self.run_id != self._callers_run:
            self._client.set_terminated(self.run_id, run.status.upper())

    def _experiment(self, client: Any) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return client.get_experiment(given).experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "squad_job")
        found = client.get_experiment_by_name(name)
        return found.experiment_id if found else client.create_experiment(name)

    def _if_active(self, run_id: str | None) -> str | None:
        """Returns the id if that run is still active. It may have been deleted, or be on another server."""
        try:
            return run_id if run_id and self._client.get_run(run_id).info.lifecycle_stage == "active" else None
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None


def _key(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:250]


TRACKER = MlflowTracker
