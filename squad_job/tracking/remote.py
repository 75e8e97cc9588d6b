"""The base of trackers that have a server. Each has its own thread, so a failure or a hang never stalls training."""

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

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20
_SHORT_WAIT_SECONDS = 10  # for a server that is failing, or when the job has been told to stop
UPLOAD_SECONDS = 900
_RETRY_SECONDS = 30


def settings_of(run: RunState) -> dict[str, Any]:
    return saved_settings(run.config) | {f"model.{name}": value for name, value in run._model_config.to_dict().items()}


class RemoteTracker(Tracker, ABC):
    """A subclass implements the four abstract methods, which run on the thread. `connect` and `send` are retried."""

    run_id: str | None = None  # Checkpoints hold it, so that a resume continues the same run.
    secret: str | None = None  # a key to mask in messages, if the client keeps it outside the environment
    _final_state: RunState | None = None
    _saved: dict[str, str] | None = None

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @abstractmethod
    def connect(self, run: RunState) -> None:
        """Starts the run on the server, or continues the one that `run_id` names."""

    @abstractmethod
    def send(self, logs: Sequence[Log]) -> None:
        """Sends logs. The first call gets the whole history, as a kill may have lost what was being sent."""

    @abstractmethod
    def finish(self, run: RunState) -> None:
        """Closes the run on the server, however it has ended."""

    @abstractmethod
    def upload(self, run: RunState) -> None:
        """Uploads the output folder, before `finish`."""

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
        self._has_work = threading.Event()
        self._deadline = float("inf")  # of the call in progress
        self._failing = self._has_warned = False
        self._thread = threading.Thread(target=self._work, args=[replace(run)], name=self.name, daemon=True)
        self._thread.start()

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        self._logs.append(run.history[-1])
        self._has_work.set()
        if time.monotonic() > self._deadline:
            self._warn("it does not answer")

    def on_train_end(self, run: RunState) -> None:
        self._final_state = replace(run)
        self._has_work.set()
        self._ended_at = time.monotonic()

    def wait_until_sent(self) -> None:
        while self._final_state and self._thread.is_alive():
            hurried = self._failing or self._final_state.status == "killed"
            limit = max(self._ended_at, self._failed_at) + _SHORT_WAIT_SECONDS if hurried else float("inf")
            if time.monotonic() > min(self._deadline, limit):
                self._warn("it does not answer")
                return
            self._thread.join(0.1)
            watchdog.progress()

    def _work(self, run: RunState) -> None:
        connected, sent = False, 0
        while True:
            self._has_work.clear()
            final_state = self._final_state
            connected = connected or self._attempt(self.connect, run, 3 * TIMEOUT_SECONDS)
            unsent = self._logs[sent:]
            if connected and unsent and self._attempt(self.send, unsent, TIMEOUT_SECONDS + len(unsent)):
                sent += len(unsent)
            if final_state:
                break
            self._has_work.wait(_RETRY_SECONDS if self._failing else None)
        uploading = final_state.status == "finished" and final_state.config.log_model
        if connected and uploading and not self._failing:
            self._attempt(self.upload, final_state, UPLOAD_SECONDS)
        if connected:  # Some clients upload as they close.
            self._attempt(self.finish, final_state, UPLOAD_SECONDS if uploading else 3 * TIMEOUT_SECONDS)

    def _attempt(self, method: Callable[[Any], None], argument: Any, seconds: float) -> bool:
        """Calls a method that may take `seconds` before it counts as hung. Returns whether it succeeded."""
        self._deadline = time.monotonic() + seconds
        try:
            method(argument)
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
            log.warning("Cannot report to %s (%s). The run goes on, and metrics.jsonl has it all.", self.name, reason)
