"""Writes and rotates a run's checkpoints on a thread, while training goes on. Only the rank with the lock saves."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from squad_job.config.groups import LoopSettings
from squad_job.model.files.manifest import OPTIMIZER, STATE
from squad_job.model.files.record import RUN_CONFIG, RunRecord, write_record
from squad_job.model.files.tensors import write_tensors
from squad_job.model.weights import Weight, copies_of
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runs.checkpoints.synced import UPLOAD_SECONDS, SyncedCheckpointFolder
from squad_job.runs.run import Run
from squad_job.runtime.background import Background
from squad_job.runtime.files import write_json
from squad_job.runtime.signals import Request


class Saver:
    def __init__(self, run: Run, record: RunRecord, settings: LoopSettings, earlier_steps: list[int]) -> None:
        """Takes the `earlier_steps` whose checkpoints were already there, and may be damaged or from a rewind."""
        self.checkpoints, self._lock, self.record, self._settings = run.checkpoints, run.lock, record, settings
        self._saving, self._saved_at, self._owes_a_save = Background("saving"), time.monotonic(), False
        self._saved_step: int | None = None
        self._earlier_steps = earlier_steps

    def requests(self) -> Request:
        """Says whether a save is due or the stop file has appeared. It runs at each step, so it touches no disk."""
        minutes = self._settings.checkpoint_minutes
        overdue = self._owes_a_save or (minutes and time.monotonic() - self._saved_at >= 60 * minutes)
        # Saving again is what brings a failed save's error to every rank.
        save = Request.SAVE if (overdue and not self._saving.is_busy) or self._saving.has_failed else Request(0)
        return save | Request.TERMINATE if self._lock.is_told_to_stop else save

    def put_off_if_busy(self) -> bool:
        """Postpones a save at the default frequency while the last is being written, and returns whether it did."""
        is_default = self._settings.checkpoint_frequency == LoopSettings.checkpoint_frequency
        self._owes_a_save = self._saving.is_busy and is_default
        return self._owes_a_save

    def save(self, progress: Progress, state: Sequence[Weight], write_model: Callable[[Path], None]) -> None:
        """Copies the state, and writes the checkpoint in the background."""
        self.wait()
        frozen, tensors = progress.copy(), copies_of(state)

        def write(folder: Path) -> None:
            write_model(folder)
            write_tensors(folder / OPTIMIZER, tensors)
            write_json(folder / RUN_CONFIG, self.record["settings"])
            write_record(folder, self.record)
            write_json(folder / STATE, asdict(frozen))

        self._saving.start(self._lock.require_held)
        self._saving.start(partial(self.checkpoints.write, progress.step, write))
        self._saved_step, self._saved_at, self._owes_a_save = progress.step, time.monotonic(), False
        self.rotate(progress)

    def rotate(self, progress: Progress) -> None:
        limit = self._settings.save_total_limit
        self._saving.start(self._lock.require_not_taken_over)
        self._saving.start(partial(self.checkpoints.rotate, limit, newest=progress.step, best=progress.best_step))

    def has(self, step: int) -> bool:
        """Tells whether this job has written that checkpoint, or this rank is writing it."""
        return step == self._saved_step or (step not in self._earlier_steps and self.checkpoints.path(step).exists())

    def wait(self) -> None:
        self._saving.wait()

    def acknowledge_stop(self) -> bool:
        """Waits until the last checkpoint is safe. Returns whether the stop file has asked for the stop."""
        deadline = time.monotonic() + UPLOAD_SECONDS
        self.wait()
        if isinstance(self.checkpoints, SyncedCheckpointFolder):
            self.checkpoints.wait_for_uploads(deadline)
        return self._lock.acknowledge_stop()

    def take_over(self) -> None:
        self._lock.inherit()

    def take_over_if_abandoned(self) -> bool:
        """Returns whether this rank is now the one that saves."""
        if not self._lock.is_acquired and self._lock.is_abandoned():
            self.take_over()
        return self._lock.is_acquired

    def hand_back(self) -> None:
        """Finishes any save and releases the lock, on a rank that has stood in for rank 0."""
        self.wait()
        self._lock.release()

    def close(self) -> None:
        self._saving.close()
        if isinstance(self.checkpoints, SyncedCheckpointFolder):
            self.checkpoints.wait_for_uploads_if_synced()
