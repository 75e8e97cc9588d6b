"""Finds, writes and rotates one run's checkpoints."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from squad_job.errors import InputError
from squad_job.model.files.manifest import OPTIMIZER, STATE, SUFFIX, damage_in, write_manifest
from squad_job.model.files.record import RECORD, RunRecord, read_record
from squad_job.model.files.tensors import read_tensors
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runtime.files import list_folder, read_json, remove_folder, remove_partials, whole_folder

if TYPE_CHECKING:
    from squad_job.model.weights import Weight

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: RunRecord
    progress: Progress

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        try:
            return cls(folder, read_record(folder / RECORD), Progress.from_json(read_json(folder / STATE)))
        except (TypeError, KeyError):
            raise InputError(
                f"{folder / STATE} is not from a release of squad_job. Choose another --run_name, or pass --restart."
            ) from None

    def restore(self, state: Sequence["Weight"]) -> None:
        """Sets the optimizer's variables, and the step's own."""
        tensors = read_tensors([self.folder / OPTIMIZER])
        for weight in state:
            if weight.name not in tensors:
                raise InputError(f"{self.folder} has no {weight.name}. Train the same weights as the run did.")
            weight.restore(tensors[weight.name])


class CheckpointFolder:
    """Manages one run's checkpoints in a folder that runs may share. Order is by step, as file times may be wrong."""

    def __init__(self, folder: Path, run_name: str) -> None:
        self._folder = folder
        self._run_name = run_name
        self._pattern = rf"{re.escape(run_name)}-step(0|[1-9][0-9]*){re.escape(SUFFIX)}"
        self._damaged: set[int] = set()

    @property
    def lock(self) -> Path:
        return self._folder / f"{self._run_name}.lock"

    def path(self, step: int) -> Path:
        return self._folder / f"{self._run_name}-step{step}{SUFFIX}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(self._pattern, path.name) for path in list_folder(self._folder))
        return sorted(int(match[1]) for match in matches if match)

    def newest_unchecked(self) -> Checkpoint | None:
        """Returns the newest checkpoint whose record can be read, without the slow check of its files."""
        for step in reversed(self.steps()):
            with suppress(InputError):
                return Checkpoint.read(self.path(step))
        return None

    def undamaged(self) -> Iterator[Checkpoint]:
        """Yields the undamaged checkpoints, newest first, and warns of each damaged one."""
        for step in reversed(self.steps()):
            if damage := damage_in(self.path(step)):
                log.warning("Skipping %s: %s", self.path(step), damage)
                self._damaged.add(step)
            else:
                yield Checkpoint.read(self.path(step))

    def newest_undamaged(self) -> Checkpoint | None:
        newest = next(self.undamaged(), None)
        if newest is None and self._damaged:
            self._on_all_damaged()
        return newest

    def _on_all_damaged(self) -> None:
        raise InputError(
            f"No checkpoint of {self._run_name} in {self._folder} is whole. Restore one from a copy, choose another "
            "--run_name, or pass --restart to discard them and start again."
        )

    def best(self, step: int, resumed_from: str | None) -> Path | None:
        """Returns the best step's folder, or None if it is lost. It may be in the run that this one resumed from."""
        folder = self.path(step)
        if not folder.exists() and resumed_from:
            their_name = read_record(Path(resumed_from) / RECORD).get("run_name", "")
            folder = CheckpointFolder(Path(resumed_from).parent, their_name).path(step)
        if damage := damage_in(folder):
            log.warning("The best checkpoint, %s, is lost (%s). The last model is exported instead.", folder, damage)
            return None
        return folder

    def write(self, step: int, write_contents: Callable[[Path], None]) -> None:
        with whole_folder(self.path(step)) as folder:
            write_contents(folder)
            write_manifest(folder)
        self._damaged.discard(step)

    def rotate(self, limit: int | None, *, newest: int, best: int | None) -> None:
        """Deletes checkpoints beyond the limit. Those after `newest` stay, until the run reaches and replaces them."""
        if not limit:
            return
        steps = [step for step in self.steps() if step <= newest]
        by_priority = sorted(
            steps, key=lambda step: (step in (newest, best), step not in self._damaged, step), reverse=True
        )
        kept = {newest, best, *self._still_needed(steps)}
        for step in by_priority[limit:]:
            if step not in kept:
                try:
                    self._remove(step)
                except OSError as error:
                    log.warning("Could not remove %s: %s", self.path(step), error.strerror)

    def _still_needed(self, steps: list[int]) -> set[int]:
        """Returns further steps to keep, whatever the limit."""
        return set()

    def _remove(self, step: int) -> None:
        remove_folder(self.path(step))

    def remove_leftovers(self) -> None:
        remove_partials(self._folder, self._pattern)

    def discard_all(self) -> None:
        # Oldest first: a kill half way leaves the newest, not an old one that a resume would quietly go back to.
        for step in self.steps():
            self._remove(step)
