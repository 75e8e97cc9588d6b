"""Carries an elastic run over a change of ranks.

A rank's state changes only between collectives, so a lost rank leaves each survivor whole, and at most one collective
behind another. The one that has come furthest then hands its state to the rest, from the variables that it trains.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from squad_job.errors import JobError
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runs.checkpoints.saver import Saver
from squad_job.runtime.cluster import Cluster, Member
from squad_job.runtime.log import speak_as
from squad_job.runtime.signals import Request
from squad_job.training.cadence import PendingWork
from squad_job.training.callbacks import Event, Notifier, events_of_a_log, step_ended
from squad_job.training.step import TrainStep
from squad_job.training.throughput import Throughput

log = logging.getLogger(__name__)

_PATIENCE_SECONDS, _TURN_SECONDS = 2, 0.25
_LOSSES_AT_A_STEP = 5  # Each successor may crash on the same work, and the launcher would go on replacing them.


class _Place(NamedTuple):
    """How far a rank has come. A later place compares greater."""

    step: int
    logs: int  # A log resets the step's totals, so these two decide what the variables hold.
    changes: int
    work: tuple[Any, ...]
    granted: tuple[bool, bool]


class Relay:
    def __init__(
        self,
        step: TrainStep,
        progress: Progress,
        pending: PendingWork,
        throughput: Throughput,
        saver: Saver,
        notifier: Notifier,
        cluster: Cluster,
    ) -> None:
        self._step, self._progress, self._pending, self._throughput = step, progress, pending, throughput
        self._saver, self._notifier, self._cluster = saver, notifier, cluster
        self.is_whole = False
        self._members: list[Member] = []

    def begin(self) -> None:
        """Once this rank has the run's first state."""
        self.is_whole, self._members = True, self._cluster.members
        self._cluster.note_that_training_has_begun()

    def catch_up(self) -> bool:
        """On every rank, when they have met. Returns False if the run has yet to begin."""
        cluster = self._cluster
        cluster.on_every_rank(self._saver.hand_back, here=not cluster.is_rank_zero)
        cluster.on_rank_zero(self._saver.take_over)
        if not cluster.has_begun_training:
            return False
        places = cluster.gather(self._place())
        if not any(places):
            cluster.fail(JobError("No rank with the run's state is left. Run the same command again to resume."))
        furthest = max(filter(None, places))
        lacking = [place is None or place[:2] != furthest[:2] for place in places]
        self._take_state(places.index(furthest), lacking)
        self._note_change(cluster.on_rank_zero(lambda: self._throughput.idle_seconds))
        return True

    def wait_for_ranks(self, seconds: float, signalled: Request, start_saving: Callable[[], None]) -> None:
        """If the ranks take long to meet, one of them saves."""
        # They look in turn, so that the first of them has the lock before the next looks.
        is_due = signalled or seconds > _PATIENCE_SECONDS + _TURN_SECONDS * self._notifier.state.rank
        can_save = self.is_whole and not self._pending.is_sealed
        if is_due and can_save and not self._saver.has(self._progress.step) and self._saver.take_over_if_abandoned():
            start_saving()
            speak_as(0)
            log.info("Saving step %d, while the job waits for ranks to start or for --min-np", self._progress.step)
        if stop := signalled.stop_error:
            self._saver.wait()
            raise stop("Stopped while waiting for ranks. Run the same command again to resume.").alone()

    @property
    def awaits_this_save(self) -> bool:
        """If rank 0 were lost with a best model half written, no rank that had trained on could save it again."""
        return self._cluster.is_elastic and self._progress.best_step == self._progress.step

    def share_trackers_states(self) -> None:
        """So that a successor of rank 0 continues the same runs on their servers."""
        if self._cluster.is_elastic:
            states = self._cluster.on_rank_zero(lambda: self._notifier.callbacks.states(only_trackers=True))
            self._progress.take_callback_states(states)

    def _place(self) -> _Place | None:
        progress = self._progress
        granted = progress.stop_requested, progress.evaluation_requested_at == progress.step
        counts = progress.step, len(progress.history), len(progress.rank_changes)
        return _Place(*counts, self._pending.standing, granted) if self.is_whole else None

    def _take_state(self, source: int, lacking: list[bool]) -> None:
        cluster, progress, notifier = self._cluster, self._progress, self._notifier
        self._step.requests()  # Those that still hold will be made again.
        mine = None
        if cluster.rank == source:
            progress.take_callback_states(notifier.callbacks.states())
            mine = progress, self._pending.standing, self._members
        theirs, standing, members = cluster.gather(mine)[source]  # type: ignore[misc]
        if any(lacking):
            self.is_whole = not lacking[cluster.rank]
            self._step.trainable.share(source)
            cluster.broadcast(self._step.variables(), source)
        missed: list[Event] = [step_ended] * (theirs.step > progress.step)
        missed += events_of_a_log(theirs.history[-1].tags) if len(theirs.history) > len(progress.history) else []
        progress.adopt(theirs)
        self._pending.standing, self._members, self.is_whole = standing, members, True
        notifier.state.step = progress.step
        notifier.tell_here(*missed)

    def _note_change(self, seconds: float) -> None:
        progress, before, now = self._progress, self._members, self._cluster.members
        left = [each.name for each in before if each not in now]
        joined = [each.name for each in now if each not in before]
        self._members = now
        self._throughput.go_on_after(seconds)
        news = [f"{', '.join(names)} {verb}" for verb, names in (("left", left), ("joined", joined)) if names]
        if news:
            progress.rank_changes.append({"step": progress.step, "left": left, "joined": joined, "seconds": seconds})
        if before[0] != now[0]:
            news.append(f"{now[0].name} is now rank 0")
            if progress.step and not self._pending.is_sealed:  # Its last checkpoint may have gone with the old one.
                self._pending.save_again()
        if sum(each["step"] == progress.step for each in progress.rank_changes if each["left"]) >= _LOSSES_AT_A_STEP:
            self._cluster.fail(
                JobError(
                    f"Ranks have left {_LOSSES_AT_A_STEP} times at step {progress.step}, so the fault is likely the "
                    "job's own. See their errors above, and then run the same command again to resume."
                )
            )
        log.info(
            "At step %d, %s. That cost %.1f s, and no step. The run goes on with %s",
            *(progress.step, ", and ".join(news) or "the ranks met again, and are the same", seconds, self._step.split),
        )
