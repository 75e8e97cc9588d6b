"""Holds a run's paths and checkpoints, and the lock that keeps it for one job."""

import os
import re
import threading
from dataclasses import dataclass

from squad_job.model.files.record import RECORD
from squad_job.runs.checkpoints.folder import CheckpointFolder
from squad_job.runs.checkpoints.synced import checkpoints_of
from squad_job.runs.paths import RunPaths
from squad_job.runtime.files import STAGING, remove_partials
from squad_job.runtime.lease import Lease

_LOOK_SECONDS = 0.2


class RunLock(Lease):
    """Locks a run for one job, and watches for its stop file. Rank 0 alone claims it."""

    def __init__(self, paths: RunPaths, checkpoints: CheckpointFolder, stop_name: str) -> None:
        self._checkpoints, self._stop_file = checkpoints, paths.checkpoint_dir / f"{stop_name}.stop"
        super().__init__(
            checkpoints.lock, f"Wait for it, stop it by creating {self._stop_file}, or choose another --run_name."
        )
        self._output_dir, self.is_told_to_stop = paths.output_dir, False

    def claim(self, *, is_jobs_first: bool = True) -> str:
        """Takes the lock, and returns the job's id. A job with folds has several runs, and one stop file for all."""
        self.acquire()
        if is_jobs_first:
            self._stop_file.unlink(missing_ok=True)  # It was meant for a job that has gone.
        self._clean_up_and_watch()
        return self.job

    def inherit(self) -> None:
        """Takes the lock over from a lost rank of this job, unless this rank holds it already."""
        if not self.is_acquired:
            self.acquire()
            self._clean_up_and_watch()

    def require_not_taken_over(self) -> None:
        """Fails if another job has taken the run. It reads the disk only if this job has been frozen."""
        if self.is_in_doubt:
            self.require_held()

    @property
    def was_taken_over(self) -> bool:
        return self.is_in_doubt and not self.is_ours()

    def acknowledge_stop(self) -> bool:
        """Returns whether the stop file has asked for a stop, and deletes it if so."""
        self.require_not_taken_over()
        if self.is_told_to_stop:  # A later one is for the ranks that go on, if any do.
            self._stop_file.unlink(missing_ok=True)
        return self.is_told_to_stop

    def _clean_up_and_watch(self) -> None:
        self._checkpoints.remove_leftovers()
        remove_partials(self._output_dir, f"{STAGING}|{re.escape(RECORD)}")
        threading.Thread(target=self._watch_for_stop_file, args=[self._released], name="stop file", daemon=True).start()

    def _watch_for_stop_file(self, released: threading.Event) -> None:
        while not released.wait(_LOOK_SECONDS):
            self.is_told_to_stop |= os.path.exists(self._stop_file)  # noqa: PTH110  (It takes a disk's error for "no".)


@dataclass(frozen=True)
class Run:
    paths: RunPaths
    checkpoints: CheckpointFolder
    lock: RunLock

    @classmethod
    def at(cls, paths: RunPaths, fold_of: str | None = None) -> "Run":
        """A fold obeys the stop file of the run that it is a fold of."""
        checkpoints = checkpoints_of(paths)
        return cls(paths, checkpoints, RunLock(paths, checkpoints, fold_of or paths.run_name))
