"""What trackers with a server share: a thread of their own, so that one which fails or hangs never stalls training."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from squad_job.config.roles import saved_settings
from squad_job.errors import first_line
from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime import watchdog
from squad_job.runtime.secrets import without_secrets
from squad_job.tracking.base import RunState, Tracker

_logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 20
_HURRIED_SECONDS = 10  # for a server that is failing, or when the platform's notice is running out
UPLOAD_SECONDS = 900
_RETRY_SECONDS = 30
TABLE_ROWS = 1000


def settings_of(run: RunState) -> dict[str, Any]:
    return saved_settings(run.config) | {f"model.{name}": value for name, value in run.model.config.to_dict().items()}


class RemoteTracker(Tracker, ABC):
    """A subclass gives the four abstract methods, which run on the thread. `connect` and `send` are tried again."""

    run_id: str | None = None  # Checkpoints hold it, so that a resume continues the same run.
    secret: str | None = None  # one that the client keeps outside the environment
    _ending: RunState | None = None
    _saved: dict[str, str] | None = None

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @abstractmethod
    def connect(self, run: RunState) -> None:
        """Starts the run on the server, or continues the one that `run_id` names."""

    @abstractmethod
    def send(self, logs: Sequence[Log]) -> None:
        """After `connect`, it is first given the whole history: a kill may have cut off what was on its way."""

    @abstractmethod
    def finish(self, run: RunState) -> None:
        """However the run has ended."""

    @abstractmethod
    def upload(self, run: RunState) -> None:
        """Of the output folder, before `finish`."""

    def state_dict(self) -> Any:
        return {"run_id": self.run_id, "run_name": self._run_name} if self.run_id else None

    def load_state_dict(self, state: Any) -> None:
        self._saved = state

    def on_train_begin(self, run: RunState) -> None:
        self._run_name = run.run_name
        if self._saved and self._saved["run_name"] == run.run_name:  # Another run's checkpoint starts a run of our own.
            self.run_id = self._saved["run_id"]
        self._logs = list(run.history)
        self._failed_at = 0.0  # when the present run of failures began
        self._news = threading.Event()
        self._deadline = float("inf")  # of the call in progress
        self._failing = self._has_warned = False
        self._thread = threading.Thread(target=self._work, args=[replace(run)], name=self.name, daemon=True)
        self._thread.start()

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        self._logs.append(run.history[-1])
        self._news.set()
        if time.monotonic() > self._deadline:
            self._warn("it does not answer")

    def on_train_end(self, run: RunState) -> None:
        self._ending = replace(run)
        self._news.set()
        self._ended_at = time.monotonic()

    def wait_until_sent(self) -> None:
        while self._ending and self._thread.is_alive():
            hurried = self._failing or self._ending.status == "killed"
            limit = max(self._ended_at, self._failed_at) + _HURRIED_SECONDS if hurried else float("inf")
            if time.monotonic() > min(self._deadline, limit):
                self._warn("it does not answer")
                return
            self._thread.join(0.1)
            watchdog.progress()

    def _work(self, run: RunState) -> None:
        connected, sent = False, 0
        while True:
            self._news.clear()
            ending = self._ending
            connected = connected or self._attempt(lambda: self.connect(run), 3 * PATIENCE_SECONDS)
            unsent = self._logs[sent:]
            if (
                connected
                and unsent
                and self._attempt(lambda logs=unsent: self.send(logs), PATIENCE_SECONDS + len(unsent))
            ):
                sent += len(unsent)
            if ending:
                break
            self._news.wait(_RETRY_SECONDS if self._failing else None)
        if connected and ending.status == "finished" and ending.config.log_model and not self._failing:
            self._attempt(lambda: self.upload(ending), UPLOAD_SECONDS)
        if connected:
            uploading = ending.status == "finished" and ending.config.log_model  # Some clients upload as they close.
            self._attempt(lambda: self.finish(ending), UPLOAD_SECONDS if uploading else 3 * PATIENCE_SECONDS)

    def _attempt(self, call: Callable[..., None], seconds: float) -> bool:
        self._deadline = time.monotonic() + seconds
        try:
            call()
            self._failing = False
        except Exception as error:  # Clients raise all kinds.
            self._failing, self._failed_at = True, self._failed_at if self._failing else time.monotonic()
            reason = first_line(error).replace(self.secret, "***") if self.secret else first_line(error)
            self._warn(without_secrets(reason)[:300])
        self._deadline = float("inf")
        return not self._failing

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "Cannot report to %s (%s). The run goes on, and metrics.jsonl has it all.", self.name, reason
            )
