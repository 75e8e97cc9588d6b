"""What each step calls for, and when the run is done."""

from squad_job.training.plan import Cadence, Due
from squad_job.training.progress import Progress


class Agenda:
    def __init__(
        self, progress: Progress, cadence: Cadence, *, total_steps: int, patience: int | None, resumed: bool
    ) -> None:
        self._progress, self._cadence = progress, cadence
        self._total_steps, self._patience = total_steps, patience
        self._saved_step = progress.step if resumed else None
        self._wanted_step: int | None = None
        self._put_off_step: int | None = None

    @property
    def done(self) -> bool:
        progress = self._progress
        out_of_patience = self._patience is not None and progress.evaluations_since_best >= self._patience
        stopped = progress.stop_requested and progress.step > 0
        return out_of_patience or stopped or progress.step >= self._total_steps

    @property
    def due(self) -> Due:
        """What this step calls for, and has not yet had."""
        progress, step = self._progress, self._progress.step
        due = Due() if self.done else self._cadence.due_at(step)
        asked, logged = progress.evaluation_requested_at == step, progress.tags_of_this_step()
        return Due(
            log=due.log and "epoch" not in logged,
            validate=(due.validate or asked) and "val_loss" not in logged,
            evaluate=(due.evaluate or asked) and "eval_f1" not in logged,
            save=((due.save and self._put_off_step != step) or self._wanted_step == step) and not self.is_saved,
        )

    @property
    def is_saved(self) -> bool:
        return self._saved_step == self._progress.step

    def note_saved(self) -> None:
        self._saved_step = self._progress.step

    @property
    def save_is_routine(self) -> bool:
        """Whether one is due for the frequency's sake alone."""
        return self.due.save and not self.done and self._wanted_step != self._progress.step

    def put_off_save(self) -> None:
        self._put_off_step = self._progress.step

    def want_save(self) -> None:
        self._wanted_step = self._progress.step

    def want_evaluation(self) -> None:
        self._progress.evaluation_requested_at = self._progress.step

    def want_stop(self) -> None:
        self._progress.stop_requested = True
