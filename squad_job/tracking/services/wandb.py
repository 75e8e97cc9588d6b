"""Reports to Weights & Biases."""

import os
import re
import uuid
from collections.abc import Sequence
from typing import Any

from requests.utils import get_netrc_auth

from squad_job.errors import InputError
from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.plugins import import_extra
from squad_job.tracking.base import RunState, final_tags, output_files
from squad_job.tracking.remote import TIMEOUT_SECONDS, UPLOAD_SECONDS, RemoteTracker, settings_of

_COLUMNS = ["id", "question", "answer", "truths", "f1"]  # of the table of wrong answers
_MAX_ROWS = 1000


class WandbTracker(RemoteTracker):
    def __init__(self) -> None:
        self._wandb = wandb = import_extra("wandb", "wandb", "--report_to wandb")
        # From the variables, and from the files that `wandb login`, `wandb init` and `wandb offline` write.
        self._settings = settings = wandb.setup().settings
        offline = settings.mode in ("offline", "dryrun", "disabled")
        if not (offline or settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)):
            raise InputError(
                "--report_to wandb needs a key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline."
            )
        self.run_id = settings.run_id or uuid.uuid4().hex[:16]

    def connect(self, run: RunState) -> None:
        options: dict[str, Any] = {"console": "off", "silent": True}
        if "finish_timeout" in self._wandb.Settings.model_fields:  # Or it could hold up Python's exit for ever.
            options["finish_timeout"] = UPLOAD_SECONDS if run.config.log_model else 3 * TIMEOUT_SECONDS
        self._run = self._wandb.init(
            id=self.run_id,
            resume="allow",
            project=self._settings.project or "squad_job",
            name=self._settings.run_name or run.run_name,
            dir=os.environ.get("WANDB_DIR", str(run.logging_dir)),
            reinit="create_new",
            settings=self._wandb.Settings(**options),
        )
        self._run.config.update(settings_of(run), allow_val_change=True)
        # W&B's own step can never go back, but the run's does on a resume.
        self._run.define_metric("*", step_metric="step")
        self._last_logged_step = self._run.summary.get("step", -1) if self._run.resumed else -1
        self._resumed_at = run.step

    def send(self, logs: Sequence[Log]) -> None:
        for log in logs:
            if log.step >= min(self._last_logged_step, self._resumed_at):
                self._run.log({"step": log.step} | log.tags)

    def upload(self, run: RunState) -> None:
        artifact = self._wandb.Artifact(re.sub(r"[^A-Za-z0-9_.-]", "_", run.run_name)[:100], type="model")
        for name, path in output_files(run).items():
            artifact.add_file(str(path), name)
        self._run.log_artifact(artifact)

    def finish(self, run: RunState) -> None:
        if run.status == "finished":
            wrong = [answer | {"truths": " | ".join(answer["truths"])} for answer in run.answers if answer["f1"] < 1]
            rows = [[answer[column] for column in _COLUMNS] for answer in wrong[:_MAX_ROWS]]
            self._run.log({"step": run.step, "wrong_answers": self._wandb.Table(_COLUMNS, rows)})
        self._run.summary.update(final_tags(run) | {"status": run.status})
        self._run.finish({"finished": 0, "failed": 1, "killed": 255}[run.status])  # It shows 255 as killed.


TRACKER = WandbTracker
