"""Holds all that a run needs to go on from where it is, and saves it, restores it and syncs it between ranks.

A rank's state changes only between collectives. So when an elastic job loses a rank, each survivor's state is complete,
and at most one collective behind another's. The rank that has come furthest then gives its state to the rest.
"""

import logging
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.distributed.cluster import Cluster, Member
from squad_job.distributed.world import Survivor
from squad_job.errors import JobError, NotFinite
from squad_job.inference.runner import shows_bars
from squad_job.methods.base import Trainable
from squad_job.model.export import Exporter
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runs.checkpoints.saver import Saver
from squad_job.runs.outputs import begin_run
from squad_job.runs.run import Run
from squad_job.runtime.log import speak_as
from squad_job.runtime.signals import Request
from squad_job.tasks.base import Task
from squad_job.tracking.base import RunState
from squad_job.training.cadence import PendingWork
from squad_job.training.callbacks import Callbacks, Event, events_of_a_log, step_ended
from squad_job.training.optimizer import is_scaled
from squad_job.training.step import TrainStep
from squad_job.training.throughput import Throughput

log = logging.getLogger(__name__)

_PATIENCE_SECONDS, _TURN_SECONDS = 2, 0.25  # before the first waiting rank saves, and before each next one would
_LOSSES_AT_A_STEP = 5  # Each successor may crash on the same work, and the launcher would go on replacing them.


class TrainState(Survivor):
    """The weights and the optimizer in `train_step`, the `progress`, the `pending` work and the callbacks' states."""

    def __init__(
        self,
        run: Run,
        saver: Saver,
        settings: Config,
        task: Task,
        train_step: TrainStep,
        progress: Progress,
        total_steps: int,
        callbacks: Callbacks,
        model_for_caller: Callable[[], Any],
    ) -> None:
        self.run, self.saver, self.settings = run, saver, settings
        self.train_step, self.trainable = train_step, train_step.trainable
        self.progress, self.callbacks = progress, callbacks
        self.pending = PendingWork(progress, settings, total_steps)
        self.throughput = Throughput(progress)
        self.exporter = Exporter(self.trainable.model, task.source.tokenizer)
        self.signalled = Request(0)  # the first signal to stop that this rank has had
        self.for_callbacks = RunState(
            run_name=run.paths.run_name,
            config=settings,
            logging_dir=run.paths.logging_dir,
            output_dir=run.paths.output_dir,
            total_steps=total_steps,
            history=progress.history,
            _model_config=self.trainable.model.config,
            _get_model=model_for_caller,
            _shows_bars=shows_bars(settings),
            _logs_may_lag=not callbacks.can_steer,  # A caller's callback may read them.
            _step_graph=train_step.graph,
            _require_not_taken_over=run.lock.require_not_taken_over,
        )
        self._is_complete = False  # False until `begin` or `sync`, and while `sync` replaces the variables.
        self._members: list[Member] = []  # of the cluster that last trained

    @property
    def step(self) -> int | None:
        return self.progress.step if self._is_complete else None

    def begin(self, cluster: Cluster, checkpoint: Checkpoint | None) -> None:
        """Gives every rank the run's first state, or else the checkpoint's. Only rank 0 needs to see the folder."""
        step, trainable = self.train_step, self.trainable
        cluster.broadcast(trainable.model.variables)
        if checkpoint is None:
            cluster.on_rank_zero(trainable.begin)
            _broadcast_weights(cluster, trainable, source=0)
        else:
            log.info("Resuming from step %d: %s", self.progress.step, checkpoint.folder)
            cluster.on_rank_zero(lambda: checkpoint.restore(step.state()))
            cluster.broadcast(step.variables())
            step.loss_scale.resume(was_dynamic=is_scaled(self.progress.precision, checkpoint.record["settings"]))
            load_saved_weights(cluster, trainable, checkpoint.folder)
            self.pending.resume()
        cluster.on_rank_zero(partial(begin_run, self.run, restart=self.settings.restart))
        self._is_complete, self._members = True, list(cluster.members)

    def save(self) -> None:
        """Copies the state, and starts to write its checkpoint. Only the rank with the run's lock calls it."""
        if not self.train_step.gives_finite_loss():
            raise self.diverged()
        self.progress.take_callback_states(self.callbacks.states())
        self.saver.save(self.progress, self.train_step.state(), self.trainable.snapshot(self.exporter))

    def sync(self, cluster: Cluster) -> None:
        """Gives every rank of a new cluster the state of the one that has come furthest."""
        places = cluster.gather(self._place())
        if not any(places):
            cluster.fail(JobError("No rank with the run's state is left. Run the same command again to resume."))
        furthest = max(filter(None, places))
        source, progress = places.index(furthest), self.progress
        self.train_step.requests()  # Drops those of earlier updates. Any that still holds will be made again.
        mine = None
        if cluster.rank == source:
            progress.take_callback_states(self.callbacks.states())
            mine = progress, self.pending.flags, self._members
        theirs, flags, members = cluster.gather(mine)[source]  # type: ignore[misc]

        has_variables = [place is not None and place[:2] == furthest[:2] for place in places]
        if not all(has_variables):
            self._is_complete = has_variables[cluster.rank]
            _broadcast_weights(cluster, self.trainable, source)
            cluster.broadcast(self.train_step.variables(), source)
        missed: list[Event] = [step_ended] if theirs.step > progress.step else []
        if len(theirs.history) > len(progress.history):
            missed += events_of_a_log(theirs.history[-1].tags)
        progress.adopt(theirs)
        self.pending.flags, self._members, self._is_complete = flags, members, True
        self.notify(*missed)
        self._note_new_members(cluster)

    def wait_for_ranks(self, seconds: float) -> None:
        """Saves on one rank if the ranks take long to meet, and obeys a signal to stop."""
        saver, step = self.saver, self.progress.step
        # They look in turn, so that the first of them has the lock before the next looks.
        is_due = self.signalled or seconds > _PATIENCE_SECONDS + _TURN_SECONDS * self.for_callbacks.rank
        can_save = self._is_complete and not self.pending.flags.has_saved_last_step
        if is_due and can_save and not saver.has(step) and saver.take_over_if_abandoned():
            self.save()
            speak_as(0)
            log.info("Saving step %d, while the job waits for ranks to start or for --min-np", step)
        if stop := self.signalled.stop_error:
            saver.wait()
            raise stop("Stopped while waiting for ranks. Run the same command again to resume.").alone()

    def notify(self, *events: Event) -> None:
        """Tells this rank's callbacks of the events."""
        self.for_callbacks.step = self.progress.step
        for event in events:
            self.callbacks.notify(event, self.for_callbacks)

    def note_results(self, scores: dict[str, float], answers: list[dict[str, Any]]) -> None:
        """Gives the callbacks the final scores and answers."""
        self.for_callbacks.results, self.for_callbacks.answers = dict(scores), answers

    def diverged(self) -> NotFinite:
        """Returns the error for a loss that is no longer finite."""
        if_fp16 = ", or use --precision bf16 or fp32" if self.progress.precision == "fp16" else ""
        return NotFinite(
            f"The loss is not finite at step {self.progress.step}, so nothing is saved from it. In a new run, lower "
            f"--learning_rate or lengthen the warmup{if_fp16}."
        )

    def _place(self) -> tuple[Any, ...] | None:
        """Says how far this rank has come, as a tuple that compares greater for a later place.

        Its first two items decide what the variables hold, as a log resets the step's totals.
        """
        if not self._is_complete:
            return None
        progress = self.progress
        granted = progress.stop_requested, progress.evaluation_requested_at == progress.step
        return progress.step, len(progress.history), len(progress.rank_changes), astuple(self.pending.flags), granted

    def _note_new_members(self, cluster: Cluster) -> None:
        """Records and logs who has left and joined. It ends a job whose ranks keep leaving at one step."""
        seconds = cluster.on_rank_zero(lambda: self.throughput.idle_seconds)
        progress, before, now = self.progress, self._members, list(cluster.members)
        left = [each.name for each in before if each not in now]
        joined = [each.name for each in now if each not in before]
        self._members = now
        self.throughput.go_on_after(seconds)
        news = [f"{', '.join(names)} {verb}" for verb, names in (("left", left), ("joined", joined)) if names]
        if news:
            progress.rank_changes.append({"step": progress.step, "left": left, "joined": joined, "seconds": seconds})
        if before[0] != now[0]:
            news.append(f"{now[0].name} is now rank 0")
            if progress.step and not self.pending.flags.has_saved_last_step:  # A checkpoint may have been lost with it.
                self.pending.save_again()
        if sum(each["step"] == progress.step for each in progress.rank_changes if each["left"]) >= _LOSSES_AT_A_STEP:
            cluster.fail(
                JobError(
                    f"Ranks have left {_LOSSES_AT_A_STEP} times at step {progress.step}, so the fault is likely the "
                    "job's own. See their errors above, and then run the same command again to resume."
                )
            )
        change, split = ", and ".join(news) or "the ranks met again, and are the same", self.train_step.split
        log.info(
            f"At step {progress.step}, {change}. That cost {seconds:.1f} s, and no step. The run goes on with {split}"
        )


def load_saved_weights(cluster: Cluster, trainable: Trainable, folder: Path) -> None:
    """Loads a checkpoint's or an export's weights on rank 0, and sends them to the other ranks."""
    cluster.on_rank_zero(partial(trainable.load, folder))
    _broadcast_weights(cluster, trainable, source=0)


def _broadcast_weights(cluster: Cluster, trainable: Trainable, source: int) -> None:
    trainable.take_layout(cluster.gather(trainable.layout())[source])
    cluster.broadcast(trainable.shared_variables(), source)
    trainable.update_model()
