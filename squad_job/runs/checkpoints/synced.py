"""Keeps checkpoints in a folder that SageMaker's agent copies to S3, and restores after an interruption.

AWS does not say when, or in what order, the agent acts, nor whether it follows a rename or a deletion. So this assumes
none of it. Its marker files are those that AWS's own XGBoost container goes by.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from squad_job.config.paths import is_synced_by_sagemaker
from squad_job.errors import InputError, JobError
from squad_job.model.files.manifest import MANIFEST, write_manifest
from squad_job.runs.checkpoints.folder import Checkpoint, CheckpointFolder
from squad_job.runs.paths import RunPaths
from squad_job.runtime import watchdog
from squad_job.runtime.files import files_in, fingerprint, list_folder

log = logging.getLogger(__name__)

_UNFINISHED, _UPLOADING, _UPLOADED = ".sagemaker-ignore", ".sagemaker-uploading", ".sagemaker-uploaded"
# SageMaker kills a job 120 s after it tells it to stop, and our launcher kills the ranks after 110 s.
UPLOAD_SECONDS = 90
_AGENT_SECONDS = 10  # for a first marker. A job that was given no S3 prefix for checkpoints has no agent.


class SyncedCheckpointFolder(CheckpointFolder):
    def __init__(self, folder: Path, run_name: str) -> None:
        super().__init__(folder, run_name)
        self._restored = set(self.steps())
        self._awaited: set[int] = set()

    @property
    def lock(self) -> Path:
        """Returns a path outside the folder, as a lock that was restored from S3 would only delay the next instance."""
        return Path(tempfile.gettempdir(), f"squad_job-{fingerprint([str(self._folder), self._run_name])[:16]}.lock")

    def _on_all_damaged(self) -> None:
        log.warning("No checkpoint of %s had reached S3 whole, so the run starts from step 0", self._run_name)

    def write(self, step: int, write_contents: Callable[[Path], None]) -> None:
        """Writes over any earlier attempt's files. Deleting them first might reach S3 after the new files do."""
        folder = self.path(step)
        try:
            with tempfile.TemporaryDirectory() as name:
                write_contents(staging := Path(name))
                write_manifest(staging)
                folder.mkdir(parents=True, exist_ok=True)
                for path in sorted(files_in(staging), key=lambda path: path.name == MANIFEST):
                    _move_for_upload(path, folder / path.name)
        except OSError as error:
            raise JobError(
                f"Could not write {folder}: {error.strerror}. Raise --volume_gb or choose a larger instance, and "
                "submit again."
            ) from error
        self._damaged.discard(step)
        self._restored.discard(step)
        self._awaited.add(step)

    def wait_for_uploads(self, deadline: float) -> None:
        """Waits until the agent has confirmed what this job wrote, as SageMaker uploads no checkpoint after the end."""
        steps, self._awaited = self._awaited, set()
        if all(map(self._is_on_s3, steps)):
            return
        log.info("Waiting for SageMaker to upload the last checkpoint")
        if not _wait_until(lambda: all(map(self._is_on_s3, steps)), deadline):
            log.warning("SageMaker has not confirmed the last checkpoint, so a resume may start from an earlier one")

    def wait_for_uploads_if_synced(self) -> None:
        """Waits at the end of a job that was not stopped, unless no agent shows itself."""

        def has_agent() -> bool:
            paths = (path for step in self.steps() for path in list_folder(self.path(step)))
            return any(path.suffix in (_UPLOADING, _UPLOADED) for path in paths)

        if self._awaited and _wait_until(has_agent, time.monotonic() + _AGENT_SECONDS):
            self.wait_for_uploads(time.monotonic() + UPLOAD_SECONDS)

    def _still_needed(self, steps: list[int]) -> set[int]:
        """Keeps the newest checkpoint on S3, the next one, their best ones, and any that is being uploaded."""
        whole = [step for step in steps if step not in self._damaged]
        safe = [step for step in whole if self._is_on_s3(step)][-1:]
        needed = {*safe, *[step for step in whole if [step] > safe][:1]}
        for step in list(needed):
            with suppress(InputError):
                needed.add(Checkpoint.read(self.path(step)).progress.best_step or step)
        return needed | set(filter(self._is_being_uploaded, steps))

    def _is_on_s3(self, step: int) -> bool:
        return step in self._restored or all(_has_marker(path, _UPLOADED) for path in files_in(self.path(step)))

    def _is_being_uploaded(self, step: int) -> bool:
        files = [] if step in self._restored else files_in(self.path(step))
        return any(_has_marker(path, _UPLOADING) and not _has_marker(path, _UPLOADED) for path in files)

    def _remove(self, step: int) -> None:
        for path in list_folder(self.path(step)):
            path.unlink(missing_ok=True)
        with suppress(OSError):  # The agent may have just left a marker.
            self.path(step).rmdir()


def _move_for_upload(source: Path, target: Path) -> None:
    unfinished = target.with_name(target.name + _UNFINISHED)
    shutil.move(source, unfinished)
    for marker in (_UPLOADING, _UPLOADED):
        target.with_name(target.name + marker).unlink(missing_ok=True)
    unfinished.replace(target)
    # For an agent that notices only writes, a byte is written again under the final name.
    with target.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), file.read(1), 0)
        os.fsync(file.fileno())


def _wait_until(condition: Callable[[], bool], deadline: float) -> bool:
    while not (is_met := condition()) and time.monotonic() < deadline:
        watchdog.progress()
        time.sleep(0.1)
    return is_met


def _has_marker(path: Path, marker: str) -> bool:
    return path.with_name(path.name + marker).exists()


def checkpoints_of(paths: RunPaths) -> CheckpointFolder:
    kind = SyncedCheckpointFolder if is_synced_by_sagemaker(paths.checkpoint_dir) else CheckpointFolder
    return kind(paths.checkpoint_dir, paths.run_name)
