"""One run's checkpoints: finding, writing and rotating them."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from squad_job.errors import InputError
from squad_job.model.files.manifest import OPTIMIZER, STATE, SUFFIX, damage_in, write_manifest
from squad_job.model.files.record import RECORD, read_record
from squad_job.model.files.tensors import read_tensors
from squad_job.model.weights import Weight
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runtime.files import list_folder, read_json, remove_folder, remove_partials, whole_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: dict[str, Any]
    progress: Progress

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        try:
            return cls(folder, read_record(folder / RECORD), Progress.from_json(read_json(folder / STATE)))
        except (TypeError, KeyError):
            raise InputError(
                f"{folder / STATE} is not from a release of squad_job. Choose another --run_name, or pass --restart."
            ) from None

    def restore(self, state: Sequence[Weight]) -> None:
        """Sets the optimizer's variables, and the step's own."""
        tensors = read_tensors([self.folder / OPTIMIZER])
        for weight in state:
            if weight.name not in tensors:
                raise InputError(f"{self.folder} has no {weight.name}. Train the same weights as the run did.")
            weight.restore(tensors[weight.name])


class CheckpointFolder:
    """Several runs can share the folder. Order goes by step number, as object stores blur file times."""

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

    def glimpse(self) -> Checkpoint | None:
        """The newest checkpoint that can be read, without the time that checking it takes."""
        for step in reversed(self.steps()):
            with suppress(InputError):
                return Checkpoint.read(self.path(step))
        return None

    def good_ones(self) -> Iterator[Checkpoint]:
        """Newest first, with a warning for each damaged one on the way."""
        for step in reversed(self.steps()):
            if damage := damage_in(self.path(step)):
                log.warning("Skipping %s: %s", self.path(step), damage)
                self._damaged.add(step)
            else:
                yield Checkpoint.read(self.path(step))

    def newest_good(self) -> Checkpoint | None:
        newest = next(self.good_ones(), None)
        if newest is None and self._damaged:
            self._none_is_whole()
        return newest

    def _none_is_whole(self) -> None:
        raise InputError(
            f"No checkpoint of {self._run_name} in {self._folder} is whole. Restore one from a copy, choose another "
            "--run_name, or pass --restart to discard them and start again."
        )

    def best(self, step: int, resumed_from: str | None) -> Path | None:
        """After --resume_from_checkpoint, the best may be among another run's checkpoints."""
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
        """Later steps, left by a rewind or by damage, are replaced when the run reaches them."""
        if not limit:
            return
        steps = [step for step in self.steps() if step <= newest]
        by_worth = sorted(
            steps, key=lambda step: (step in (newest, best), step not in self._damaged, step), reverse=True
        )
        kept = {newest, best, *self._still_needed(steps)}
        for step in by_worth[limit:]:
            if step not in kept:
                try:
                    self._remove(step)
                except OSError as error:
                    log.warning("Could not remove %s: %s", self.path(step), error.strerror)

    def _still_needed(self, steps: list[int]) -> set[int]:
        """Beyond the limit."""
        return set()

    def _remove(self, step: int) -> None:
        remove_folder(self.path(step))

    def remove_leftovers(self) -> None:
        remove_partials(self._folder, self._pattern)

    def discard_all(self) -> None:
        # Oldest first: a kill half way leaves the newest, not an old one that a resume would quietly go back to.
        for step in self.steps():
            self._remove(step)
