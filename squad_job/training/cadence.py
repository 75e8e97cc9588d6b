"""Works out what is due at each step, and when the run is done."""

import enum
import logging
from dataclasses import dataclass, replace

from squad_job.config import Config
from squad_job.config.declaration import is_default
from squad_job.config.groups import LoopSettings
from squad_job.errors import InputError
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runtime.signals import Request

log = logging.getLogger(__name__)

_FEWEST_EVALUATIONS = 5


class Work(enum.IntFlag):
    LOG = 1
    VALIDATE = 2
    EVALUATE = 4
    SAVE = 8


_NO_WORK, ALL_WORK = Work(0), Work(sum(Work))
# A checkpoint holds its step's log, and so shows by these tags what was done before it was saved.
_LEAVES_THE_TAG = {Work.LOG: "epoch", Work.VALIDATE: "val_loss", Work.EVALUATE: "eval_f1"}


@dataclass(frozen=True)
class Cadence:
    """Frequencies in steps. 0 means only at the end."""

    log: int
    validate: int
    evaluate: int
    save: int

    @classmethod
    def of(cls, settings: LoopSettings, total_steps: int | None = None) -> "Cadence":
        """Reads the frequencies. With early stopping or --load_best_model_at_end, one that is 0 follows the other.

        If the one that finds the best model was not given, a run that is too short for it is evaluated more often.
        """
        validate, evaluate = settings.validate_frequency or 0, settings.evaluate_frequency or 0
        if settings.early_stopping_patience or settings.load_best_model_at_end:
            if not (validate or evaluate):
                raise InputError(
                    "--early_stopping_patience and --load_best_model_at_end need evaluations during the run. "
                    "Set --evaluate_frequency."
                )
            validate, evaluate = validate or evaluate, evaluate or validate
            every = cls(0, validate, evaluate, 0).of_metric(settings.metric_for_best_model)
            patience = settings.early_stopping_patience or 0
            if total_steps and is_default(every) and every * (patience + 1) >= total_steps:
                often = max(total_steps // max(_FEWEST_EVALUATIONS, 2 * patience + 2), 1)
                validate, evaluate = (min(n, often) if is_default(n) else n for n in (validate, evaluate))
        return cls(settings.logging_steps or 0, validate, evaluate, settings.checkpoint_frequency or 0)

    def of_metric(self, metric: str) -> int:
        """Returns the steps between two measurements of this metric."""
        return self.validate if metric.startswith("val_") else self.evaluate

    def due_at(self, step: int) -> Work:
        every = {Work.LOG: self.log, Work.VALIDATE: self.validate, Work.EVALUATE: self.evaluate, Work.SAVE: self.save}
        return Work(sum(work for work, steps in every.items() if step and steps and step % steps == 0))


def with_cadence(settings: Config, total_steps: int) -> Config:
    """Returns the settings with the frequencies that a run of this length has, and logs what may surprise the user."""
    if settings.folds:  # The last run of a cross-validation holds nothing out, so its scores never change.
        return replace(settings, evaluate_frequency=0)
    cadence, patience = Cadence.of(settings, total_steps), settings.early_stopping_patience
    every = cadence.of_metric(settings.metric_for_best_model)
    if patience and every * (patience + 1) >= total_steps:
        log.warning(
            "With an evaluation every %d of %d steps, --early_stopping_patience %d can never stop the run. Lower it, "
            "or evaluate more often.",
            *(every, total_steps, patience),
        )
    elif settings.load_best_model_at_end and every >= total_steps:
        log.warning(
            "With an evaluation every %d of %d steps, --load_best_model_at_end has only the last model to choose from. "
            "Evaluate more often.",
            *(every, total_steps),
        )
    if cadence == Cadence.of(settings):
        return settings
    log.info("The run has only %d steps, so it is evaluated every %d to find its best model", total_steps, every)
    evaluate = settings.evaluate_frequency and cadence.evaluate
    return replace(settings, validate_frequency=cadence.validate, evaluate_frequency=evaluate)


@dataclass
class WorkFlags:
    """Says how far the work after an update has come. Compared in this order, a later place is greater."""

    has_saved_last_step: bool = False  # The run's last checkpoint is on the disk.
    is_loading_best_model: bool = False  # The weights may no longer be the last step's.
    done: Work = _NO_WORK
    requested: Work = _NO_WORK
    put_off: Work = _NO_WORK


class PendingWork:
    """Tracks what the current step calls for, and has not yet had."""

    def __init__(self, progress: Progress, settings: LoopSettings, total_steps: int) -> None:
        self._progress, self._total_steps, self._patience = progress, total_steps, settings.early_stopping_patience
        self._cadence = Cadence.of(settings)
        self.flags = WorkFlags()

    def resume(self) -> None:
        """Works out from a checkpoint's log what was done at its step."""
        tags = self._progress.tags_of_this_step()
        self.flags.done = Work(sum(work for work, tag in _LEAVES_THE_TAG.items() if tag in tags)) | Work.SAVE

    def advance(self) -> None:
        self._progress.step += 1
        self.flags = WorkFlags()

    @property
    def is_last_step(self) -> bool:
        progress = self._progress
        out_of_patience = self._patience is not None and progress.evaluations_since_best >= self._patience
        return out_of_patience or (progress.stop_requested and progress.step > 0) or progress.step >= self._total_steps

    @property
    def due(self) -> Work:
        step, flags = self._progress.step, self.flags
        regular = ALL_WORK if self.is_last_step else self._cadence.due_at(step) & ~flags.put_off
        evaluation = Work.VALIDATE | Work.EVALUATE if self._progress.evaluation_requested_at == step else _NO_WORK
        return (regular | evaluation | flags.requested) & ~flags.done

    @property
    def is_saved(self) -> bool:
        return Work.SAVE in self.flags.done

    @property
    def save_is_routine(self) -> bool:
        """Whether a save is due only because of --checkpoint_frequency."""
        return Work.SAVE in self.due & ~self.flags.requested and not self.is_last_step

    def note_done(self, work: Work) -> None:
        self.flags.done |= work

    def save_again(self) -> None:
        self.flags.done &= ~Work.SAVE
        self.flags.requested |= Work.SAVE

    def put_off_save(self) -> None:
        self.flags.put_off = Work.SAVE

    def grant(self, requests: Request) -> None:
        """Makes the requested work due. A request to evaluate or finish goes in the progress, to survive a resume."""
        if Request.SAVE in requests:
            self.flags.requested |= Work.SAVE
        if Request.EVALUATE in requests:
            self._progress.evaluation_requested_at = self._progress.step
        if Request.FINISH in requests:
            self._progress.stop_requested = True
