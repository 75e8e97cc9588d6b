"""Keeps a trial's record on the disk, and runs its processes."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from squad_job.errors import FAILURE_FILE_VARIABLE, Failure, InputError, Interrupted, Terminated
from squad_job.platforms.launcher import TRACKER_PREFIXES
from squad_job.platforms.link import Link
from squad_job.runs.migrate import CURRENT_DEFAULTS
from squad_job.runtime.files import list_folder, read_json, remove_folder, require_known_version, write_json
from squad_job.runtime.lease import Lease
from squad_job.search.space import Space, rivals_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of search.json and trial.json
# A trial runs on this host, and is a run of its own in each tracker.
_NOT_FOR_TRIALS = ("HOSTS", "HOSTFILE", "COMET_EXPERIMENT_KEY", *(f"{prefix}_RUN_ID" for prefix in TRACKER_PREFIXES))
_FAILURE = "failure.json"
TRIAL_MODULE = "squad_job.cli.trial"


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise InputError(f"{path} is not from a search. Move it away, or choose another --output_dir.")
    require_known_version(path, content.pop("format_version"), FORMAT_VERSION)
    return content


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    state: str = "running"  # or finished, pruned, failed
    reports: list[list[float]] = field(default_factory=list)  # step, percent of the run, the metric
    value: float | None = None
    error: str = ""
    exit_code: int | None = None
    generation: int = 0  # how often population-based training has given it a checkpoint to go on from


@dataclass(frozen=True)
class Search:
    """Holds what all of a search's trials share."""

    name: str
    folder: Path
    settings: dict[str, Any]
    space: Space
    metric: str
    maximise: bool
    n_trials: int
    ranks: int
    seed: int
    overrides: bytes = b""  # a Python caller's functions and callbacks, which reach a trial through a socket
    defaults_version: int = CURRENT_DEFAULTS

    def settings_with(self, params: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in rivals_of(params)} | params

    def trials(self) -> list[Trial]:
        paths = (folder / "trial.json" for folder in list_folder(self.folder / "trials"))
        stored = [Trial(**read_versioned(path)) for path in paths if path.exists()]
        return sorted(stored, key=lambda trial: trial.number)

    def trial(self, number: int, params: dict[str, Any]) -> Trial:
        """Returns the stored trial, or saves a new one with these values."""
        path = self.folder_of(number) / "trial.json"
        return Trial(**read_versioned(path)) if path.exists() else self.save(Trial(number, params))

    def save(self, trial: Trial) -> Trial:
        write_json(self.folder_of(trial.number) / "trial.json", {"format_version": FORMAT_VERSION} | asdict(trial))
        return trial

    def end(self, trial: Trial, state: str) -> None:
        trial.state = state
        self.save(trial)
        remove_folder(self.folder_of(trial.number) / "checkpoints")
        shown = f"{self.metric} {trial.value:.4g}" if trial.value is not None and not trial.error else trial.error
        log.info("Trial %d: %s%s", trial.number, state, f" ({shown})" if shown else "")

    def wait_for_trials(self) -> None:
        """Waits for the trials' processes to exit, and deletes any checkpoint that an ended one saved as it left."""
        for trial in self.trials():
            with Lease(self.lock_of(trial.number), advice=None):
                if trial.state != "running":
                    remove_folder(self.folder_of(trial.number) / "checkpoints")

    def lock_of(self, number: int) -> Path:
        """Returns the lock of a trial's rank 0. It makes a restarted search wait until that trial has saved."""
        return self.folder_of(number) / "trial.lock"

    def folder_of(self, number: int) -> Path:
        return self.folder / "trials" / str(number)


class TrialRun:
    """Starts or resumes a trial's processes. At each evaluation they save, and wait for `next_report` or `close`."""

    def __init__(self, search: Search, trial: Trial) -> None:
        self._search, self._trial = search, trial
        self._folder = search.folder_of(trial.number)
        generation = f"-{trial.generation}" if trial.generation else ""
        self._run_name = f"{search.name[:150]}-trial{trial.number}{generation}"
        self._cleanup = ExitStack()
        self._link: Link | None = None
        address = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "socket"
        self._server = self._cleanup.enter_context(socket.create_server(str(address), family=socket.AF_UNIX))
        self._server.settimeout(0.2)
        self._process = self._start(address)

    def next_report(self) -> list[float] | None:
        """Runs the trial to its next report. If it ends instead, this records how, and returns None."""
        trial = self._trial
        link = self._link = self._link or self._connect_ranks()
        while link:
            link.send({"go": True})
            if (message := link.receive()) is None:
                break
            # A resume repeats its checkpoint's evaluation.
            if not trial.reports or message["step"] > trial.reports[-1][0]:
                trial.reports.append([message["step"], message["percent"], message["value"]])
                trial.value = message["value"]
                self._search.save(trial)
                return trial.reports[-1]
        self.close()
        if self._process.returncode in (Terminated.exit_code, Interrupted.exit_code, -signal.SIGTERM):
            raise Terminated(f"Trial {trial.number} was told to stop. Run the same command again to resume the search.")
        trial.exit_code = self._process.returncode
        if trial.exit_code:
            failure = Failure.read(self._folder / _FAILURE)
            lines = failure.message.splitlines() if failure else []
            trial.error = " ".join(dict.fromkeys(lines[:1] + lines[-1:])) or f"It ended with code {trial.exit_code}."
        else:
            trial.value = self._final_value()
            trial.error = "" if trial.value is not None else f"The run gave no {self._search.metric}."
        self._search.end(trial, "failed" if trial.error else "finished")
        return None

    def checkpoint(self) -> Path:
        """Returns the checkpoint of the latest report."""
        return self._folder / "checkpoints" / f"{self._run_name}-step{int(self._trial.reports[-1][0])}.ckpt"

    def close(self) -> None:
        """Closes the link, which makes the trial save and exit, and waits for that."""
        self._cleanup.close()
        self._process.wait()

    def _start(self, address: Path) -> subprocess.Popen:
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_TRIALS}
        if parent := os.environ.get("MLFLOW_RUN_ID") or os.environ.get("AZUREML_RUN_ID"):
            environment["SQUAD_JOB_PARENT_RUN_ID"] = parent
        environment |= {"RANKS": str(self._search.ranks), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        log.info("Trial %d: %s", self._trial.number, json.dumps(self._trial.params))
        with Lease(self._search.lock_of(self._trial.number), advice=None):
            (self._folder / _FAILURE).unlink(missing_ok=True)
        environment[FAILURE_FILE_VARIABLE] = str(self._folder / _FAILURE)
        with (self._folder / "log.txt").open("w") as output:
            return subprocess.Popen(
                [sys.executable, "-m", "squad_job.platforms", "--module", TRIAL_MODULE, address],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _connect_ranks(self) -> Link | None:
        """Gives every rank its work, and returns the link to rank 0."""
        first, met = None, 0
        while met < self._search.ranks and self._process.poll() is None:
            with suppress(TimeoutError):
                connection = self._cleanup.enter_context(self._server.accept()[0])
                files: list[Any] = [self._cleanup.enter_context(connection.makefile(mode)) for mode in ("rb", "wb")]
                self._cleanup.callback(connection.shutdown, socket.SHUT_RDWR)
                link, met = Link("trial", *files), met + 1
                first = link if (link.receive() or {}).get("rank") == 0 else first
                link.send(self._work())
        return first

    def _work(self) -> dict[str, Any]:
        """Returns the message from which `cli/trial.py` starts a rank."""
        search, trial, folder = self._search, self._trial, self._folder
        places = {"output_dir": "model", "checkpoint_dir": "checkpoints", "logging_dir": "logs"}
        settings = search.settings_with(trial.params) | {name: str(folder / part) for name, part in places.items()}
        settings |= {"run_name": self._run_name, "disable_tqdm": True}
        if trial.generation:
            settings["resume_from_checkpoint"] = str(_inherited(search, trial))
        may_change = sorted(rivals_of(search.space)) if trial.generation else []
        work = {"settings": settings, "metric": search.metric, "may_change": may_change}
        lock = str(search.lock_of(trial.number))
        return work | {"defaults_version": search.defaults_version, "overrides": search.overrides.hex(), "lock": lock}

    def _final_value(self) -> float | None:
        """Returns the exported model's metric, which with --load_best_model_at_end may not be the last step's."""
        step = read_json(self._folder / "model" / "train_results.json")["exported_step"]
        lines = map(json.loads, (self._folder / "logs" / "metrics.jsonl").read_text().splitlines())
        metric = self._search.metric
        return next((line[metric] for line in lines if line["step"] == step and metric in line), None)


def inherit_checkpoint(search: Search, trial: Trial, checkpoint: Path, params: dict[str, Any], reports: list) -> None:
    """Makes the trial go on from a checkpoint, its own or another's, with these values."""
    trial.generation, trial.params, trial.reports = trial.generation + 1, params, reports
    target = _inherited(search, trial)
    remove_folder(target)
    shutil.copytree(checkpoint, target)
    search.save(trial)
    for earlier in target.parent.glob("*.ckpt"):
        if earlier != target:
            remove_folder(earlier)


def _inherited(search: Search, trial: Trial) -> Path:
    return search.folder_of(trial.number) / "checkpoints" / f"inherited-{trial.generation}.ckpt"
