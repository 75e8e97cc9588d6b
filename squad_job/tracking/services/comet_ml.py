"""Reports to Comet."""

import os
import uuid
from collections.abc import Sequence

from squad_job.config.declaration import BOOLEAN_WORDS
from squad_job.errors import InputError
from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.plugins import import_extra
from squad_job.tracking.base import RunState, final_tags, output_files
from squad_job.tracking.remote import RemoteTracker, settings_of

_DEFAULTS = {
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "COMET_LOGGING_CONSOLE": "CRITICAL",
    "COMET_DISPLAY_SUMMARY_LEVEL": "0",
    # It would upload the environment's variables, and ask every cloud's metadata service about the host.
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
}


class CometTracker(RemoteTracker):
    def __init__(self) -> None:
        for variable, value in _DEFAULTS.items():
            os.environ.setdefault(variable, value)
        self._comet = comet = import_extra("comet_ml", "comet_ml", "--report_to comet_ml")
        self._online = BOOLEAN_WORDS.get(os.environ.get("COMET_START_ONLINE", "").lower(), True)
        self._online &= os.environ.get("COMET_MODE", "").lower() != "offline"
        self.secret = comet.get_config("comet.api_key")
        if not self.secret:
            self._online &= "COMET_OFFLINE_DIRECTORY" not in os.environ
            if self._online:
                raise InputError("--report_to comet_ml needs a key. Set COMET_API_KEY, or COMET_START_ONLINE=false.")
        self.run_id = os.environ.get("COMET_EXPERIMENT_KEY") or uuid.uuid4().hex

    def connect(self, run: RunState) -> None:
        options = self._comet.ExperimentConfig(
            name=os.environ.get("COMET_START_EXPERIMENT_NAME", run.run_name),
            offline_directory=os.environ.get("COMET_OFFLINE_DIRECTORY", str(run.logging_dir / "comet")),
            auto_output_logging=False,
            log_code=False,
            log_git_patch=False,  # Uncommitted changes can hold anything.
            parse_args=False,
        )
        self._experiment = self._comet.start(
            project_name=self._comet.get_config("comet.project_name") or "squad_job",
            experiment_key=self.run_id,
            mode="get_or_create",
            online=self._online,
            experiment_config=options,
        )
        if not self._experiment.alive:  # It hides some failures to start.
            raise ConnectionError("the experiment did not start")
        self._experiment.log_parameters(settings_of(run), nested_support=False)

    def send(self, logs: Sequence[Log]) -> None:
        for log in logs:
            self._experiment.log_metrics(log.tags, step=log.step)

    def upload(self, run: RunState) -> None:
        for name, path in output_files(run).items():
            self._experiment.log_model("model", str(path), file_name=name)

    def finish(self, run: RunState) -> None:
        self._experiment.log_metrics(final_tags(run), step=run.step)
        self._experiment.log_other("status", run.status)  # Comet itself knows only running and ended.
        self._experiment.end()


TRACKER = CometTracker
