"""A run's files through its life: who holds them, where it resumes from, and what it saves. Rank 0 alone uses it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.errors import InputError, RunConflict
from squad_job.files import read_json, require_writable
from squad_job.model.architecture import edits_between
from squad_job.model.weights import Weight
from squad_job.places import (
    RECORD,
    SQUAD_FOLDER,
    TFDS_FOLDER,
    WEIGHTS,
    Places,
    cache_dir_of,
    is_synced_by_sagemaker,
    prefix_of,
)
from squad_job.training import outputs
from squad_job.training.background import Background
from squad_job.training.checkpoint_files import damage_in, require_whole
from squad_job.training.checkpoints import Checkpoint, CheckpointFolder, snapshot
from squad_job.training.damage import losses_in, set_changed_weights_aside
from squad_job.training.identity import ResumeRules, differences
from squad_job.training.lease import Lease
from squad_job.training.progress import Progress
from squad_job.training.signals import Request
from squad_job.training.synced_checkpoints import SyncedCheckpointFolder
from squad_job.training.upgrade import Upgrade

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2


class Run:
    def __init__(self, config: Config, places: Places, rules: ResumeRules) -> None:
        self._config = config
        self._places = places
        self._rules = rules
        kind = SyncedCheckpointFolder if is_synced_by_sagemaker(places.checkpoint_dir) else CheckpointFolder
        self._checkpoints = kind(places.checkpoint_dir, places.run_name)
        self._stop_file = places.checkpoint_dir / f"{places.run_name}.stop"
        advice = f"Wait for it, stop it by creating {self._stop_file}, or choose another --run_name."
        self._lease = Lease(self._checkpoints.lock, advice)
        self._record: dict[str, Any] = {}
        self._upgrade = Upgrade({})
        self._saved_at = time.monotonic()
        self._saving = Background("saving")
        self._owes_a_save = False
        self._stop_file_seen, self._released = threading.Event(), threading.Event()

    def check_folders(self) -> None:
        for flag in ("output_dir", "checkpoint_dir", "logging_dir"):
            require_writable(
                getattr(self._places, flag), f"--{flag}" if getattr(self._config, flag) else "--fsx_prefix"
            )
        replaced = [self._places.output_dir, *map(self._checkpoints.path, self._checkpoints.steps())]
        needed = [("model", self._config.model_name_or_path), *(("teacher", name) for name in self._config.teacher)]
        for flag, name in needed:
            if Path(name).resolve() in [folder.resolve() for folder in replaced]:
                raise RunConflict(
                    f"This run would write over --{flag} {name}, which it needs in order to resume. Choose another "
                    "--output_dir or --run_name."
                )
        self._require_own_output_dir()

    def revision_to_keep(self, current: str | None) -> str | None:
        """The Hub commit that the run began with, if the Hub's main branch has moved since."""
        if current is None or self._config.restart or self._config.model_revision:
            return None
        glimpse = self._checkpoints.glimpse()
        record = glimpse.record if glimpse else self._own_output()
        if glimpse and record.get("base_model") != {"name": self._config.model_name_or_path, "revision": current}:
            checked = self._checkpoints.newest_good()
            record = checked.record if checked else {}
        base = record.get("base_model", {})
        moved = base.get("name") == self._config.model_name_or_path and base["revision"] != current
        return base["revision"] if moved else None

    def claim(self) -> None:
        self._lease.acquire()
        self._stop_file.unlink(missing_ok=True)  # It was meant for a job that has gone.
        self._checkpoints.remove_leftovers()

    def release(self) -> None:
        self._released.set()
        self._saving.close()
        self._lease.release()

    def finished_output(self, record: dict[str, Any], upgrade: Upgrade) -> dict[str, Any] | None:
        """Takes the run's description, and returns the output folder's record if there is nothing left to do."""
        self._record, self._upgrade = record, upgrade
        config, folder, earlier = self._config, self._places.output_dir, self._own_output()
        if not earlier.get("finished") or config.restart:
            return None
        if config.overwrite_output_dir and self._changes_of_course(earlier, folder):
            return None
        self._require_same_run(earlier, folder)
        if config.resume_from_checkpoint and earlier.get("resumed_from") != self._named_checkpoint_id():
            return None
        lost = losses_in(folder, earlier)
        rescoring = differences(upgrade.reconciled(earlier, record)["judging"], record["judging"])
        if (lost or rescoring) and self._checkpoints.steps():
            if lost:
                log.warning("In %s, %s. It is exported again from the checkpoints", folder, ", ".join(lost.values()))
            return None  # The last checkpoint gives them again, with no training.
        if WEIGHTS in lost:
            raise RunConflict(
                f"The run in {folder} has finished and has no checkpoint left, but {lost[WEIGHTS]}. Restore it from a "
                "copy, or pass --restart to train again."
            )
        if rescoring:
            raise RunConflict(
                f"The run in {folder} has finished and has no checkpoint left, but {'; '.join(rescoring)}. To score "
                "its model, use the evaluate command; to train again, pass --restart."
            )
        if lost:
            log.warning("In %s, %s, and no checkpoint is left to export again", folder, ", ".join(lost.values()))
        upgrade.warn(earlier, record, "These are its results from then. To train on today's reading, pass --restart.")
        return earlier

    def starting_point(self) -> Checkpoint | None:
        if self._config.restart:
            return None
        checkpoint = (
            self._named_checkpoint() if self._config.resume_from_checkpoint else self._checkpoints.newest_good()
        )
        if checkpoint:
            self._require_same_run(checkpoint.record, checkpoint.folder)
            self._record.setdefault("resumed_from", checkpoint.record.get("resumed_from"))
            earlier = self._upgrade.reconciled(checkpoint.record, self._record)
            if changed := differences(earlier["judging"], self._record["judging"]):
                self._score_afresh(checkpoint, changed)
            afresh = self._upgrade.changes_the_scoring(checkpoint.record, self._record)
            if afresh:
                checkpoint.progress.forget_best()
            forgotten = ", and the best score so far is forgotten" * afresh
            self._upgrade.warn(checkpoint.record, self._record, f"It goes on with today's reading{forgotten}.")
        return checkpoint

    def note_settings(self, settings: dict[str, Any]) -> None:
        """Those that run, which on a resume may not be those that were asked for."""
        self._record["settings"] = settings

    def require_not_taken_over(self) -> None:
        """Before anything is written. It touches the disk only if the job has been frozen."""
        if self._lease.is_in_doubt:
            self._lease.require_held()

    @property
    def was_taken_over(self) -> bool:
        return self._lease.is_in_doubt and not self._lease.is_ours()

    def begin(self) -> None:
        """Once every check has passed, and not before, `--restart` takes effect."""
        self.require_not_taken_over()
        if earlier := self._own_output():
            if earlier.get("finished") and (kept := set_changed_weights_aside(self._places.output_dir, earlier)):
                log.warning("%s is not what this run exported, so it is kept as %s", WEIGHTS, kept)
            outputs.write_record(self._places.output_dir, earlier | {"finished": False})
        if self._config.restart:
            self._checkpoints.discard_all()
        self._saved_at = time.monotonic()
        threading.Thread(target=self._watch_for_stop_file, name="stop file", daemon=True).start()

    def requests(self) -> Request:
        """Asked at each step, so it touches no disk."""
        minutes = self._config.checkpoint_minutes
        overdue = self._owes_a_save or (minutes and time.monotonic() - self._saved_at >= 60 * minutes)
        # Saving again is what brings a failed save's error to every rank.
        save = Request.SAVE if (overdue and not self._saving.is_busy) or self._saving.has_failed else Request(0)
        return save | Request.TERMINATE if self._stop_file_seen.is_set() else save

    def put_off_if_busy(self) -> bool:
        """On a fast device, the default frequency can outrun the disk. One that the user chose is kept."""
        self._owes_a_save = self._saving.is_busy and self._config.checkpoint_frequency == Config.checkpoint_frequency
        return self._owes_a_save

    def acknowledge_stop(self) -> None:
        self.finish_saving()
        self.require_not_taken_over()
        self._stop_file.unlink(missing_ok=True)

    def save(self, progress: Progress, state: Sequence[Weight], write_model: Callable[[Path], None]) -> None:
        """Only takes copies. They are written while training goes on."""
        self.finish_saving()
        contents = snapshot(progress, self._record, state, write_model)
        self._saving.start(self._lease.require_held)
        self._saving.start(partial(self._checkpoints.write, progress.step, contents))
        self._saved_at, self._owes_a_save = time.monotonic(), False
        self.rotate(progress)

    def rotate(self, progress: Progress) -> None:
        limit = self._config.save_total_limit
        self._saving.start(self.require_not_taken_over)
        self._saving.start(partial(self._checkpoints.rotate, limit, newest=progress.step, best=progress.best_step))

    def finish_saving(self) -> None:
        self._saving.wait()

    def checkpoint_path(self, step: int) -> Path:
        return self._checkpoints.path(step)

    def best_folder(self, step: int) -> Path | None:
        folder = self._checkpoints.path(step)
        # After --resume_from_checkpoint, the best may be among another run's checkpoints.
        if not folder.exists() and (named := self._config.resume_from_checkpoint):
            their_name = outputs.read_record(Path(named) / RECORD).get("run_name", "")
            folder = CheckpointFolder(Path(named).parent, their_name).path(step)
        if damage := damage_in(folder):
            log.warning("The best checkpoint, %s, is lost (%s). The last model is exported instead.", folder, damage)
            return None
        return folder

    @contextmanager
    def publishing(self, facts: dict[str, Any]) -> Iterator[Path]:
        self._lease.require_held()
        self._require_own_output_dir(only_other_runs=True)
        with outputs.publishing_run(self._places.output_dir, self._record | facts) as folder:
            yield folder
            self.require_not_taken_over()

    def _watch_for_stop_file(self) -> None:
        while not self._released.wait(_LOOK_SECONDS):
            if os.path.exists(self._stop_file):  # noqa: PTH110  (It takes a disk's error for "no".)
                self._stop_file_seen.set()

    def _own_output(self) -> dict[str, Any]:
        record = outputs.read_record(self._places.output_dir / RECORD)
        return record if record.get("run_name") == self._places.run_name else {}

    def _require_own_output_dir(self, *, only_other_runs: bool = False) -> None:
        """At the end, files that the user has put there since the start are no reason to withhold the model."""
        places, config = self._places, self._config
        if config.overwrite_output_dir or self._own_output():
            return
        inputs = [cache_dir_of(config), *(prefix_of(config) / name for name in (SQUAD_FOLDER, TFDS_FOLDER))]
        found = outputs.foreign_files(places.output_dir, [places.checkpoint_dir, places.logging_dir, *inputs])
        if RECORD in found or (found and not only_other_runs):
            raise RunConflict(
                f"--output_dir {places.output_dir} holds files that are not from the run {places.run_name}, such as "
                f"{found[0]}. Choose another folder, or pass --overwrite_output_dir, which replaces only the kinds of "
                "file that this job writes."
            )

    def _require_same_run(self, earlier: dict[str, Any], folder: Path) -> None:
        changed = self._changes_of_course(earlier, folder)
        if self._rules.exact_match_only:
            changed += differences(self._upgrade.reconciled(earlier, self._record)["judging"], self._record["judging"])
            asked = earlier.get("asked_batch_size", earlier["settings"].get("per_gpu_batch_size"))
            name = "per_gpu_batch_size"
            changed += differences({name: asked}, {name: self._config.per_gpu_batch_size})
        if changed:
            raise _conflict(folder, changed)

    def _changes_of_course(self, earlier: dict[str, Any], folder: Path) -> list[str]:
        kept = {name: value for name, value in self._record["course"].items() if name not in self._rules.may_change}
        architecture = earlier.get("architecture", {})
        if not architecture:  # Release 1.0.0 recorded none, but saved the config beside the weights.
            with suppress(InputError):
                architecture = read_json(folder / "config.json")
        course = self._upgrade.reconciled(earlier, self._record)["course"]
        return differences(course, kept) + edits_between(architecture, self._record["architecture"])

    def _score_afresh(self, checkpoint: Checkpoint, changed: list[str]) -> None:
        """Earlier scores cannot be compared with later ones, which matters if they steer the run."""
        steering = ("early_stopping_patience", "load_best_model_at_end")
        if any(checkpoint.record["settings"][name] and getattr(self._config, name) for name in steering):
            raise _conflict(checkpoint.folder, changed)
        # Asking for the best model afterwards changes no score.
        if any(not line.startswith("--load_best_model_at_end ") for line in changed):
            log.warning("Scoring has changed, so the best score so far is forgotten: %s", "; ".join(changed))
            checkpoint.progress.forget_best()

    def _named_checkpoint(self) -> Checkpoint:
        """The same command, run again, continues from its own progress instead of going back to the named one."""
        self._record["resumed_from"] = named = self._named_checkpoint_id()
        for checkpoint in self._checkpoints.good_ones():
            if checkpoint.record.get("resumed_from") == named:
                return checkpoint
            self._require_same_run(checkpoint.record, checkpoint.folder)  # We would write over it.
        folder = Path(self._config.resume_from_checkpoint or "")
        if not folder.is_dir():
            raise InputError(f"--resume_from_checkpoint {folder} is not a folder. Give it a RUN-stepN.ckpt folder.")
        require_whole(folder)
        return Checkpoint.read(folder)

    def _named_checkpoint_id(self) -> str:
        """By its name, as rotation may have removed the folder since, and the disk may be mounted elsewhere."""
        return Path(self._config.resume_from_checkpoint or "").resolve().name


def _conflict(folder: Path, changed: list[str]) -> RunConflict:
    listed = "".join(f"\n  {line}" for line in changed)
    return RunConflict(
        f"This is not the run that was saved in {folder}:{listed}\nRestore the earlier values to resume it, choose "
        "another --run_name for a new run, or pass --restart to discard it."
    )
