"""Runs the training loop on one cluster: update, log, validate, evaluate, save and stop."""

import itertools
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from squad_job.config.declaration import is_default
from squad_job.data.order import BatchSplit, Stream
from squad_job.data.question_sets import QuestionSets
from squad_job.data.windows import Batcher
from squad_job.distributed.cluster import Cluster
from squad_job.distributed.world import World
from squad_job.errors import HostsChanged, InputError, Interrupted, JobError, NotFinite, Terminated, count_of
from squad_job.evaluation.score_sheet import ScoreSheet
from squad_job.inference.run_windows import Pace, run_windows
from squad_job.runtime.signals import Request, handling_stop_signals, on_stop_signals
from squad_job.tasks.base import Task
from squad_job.training.cadence import ALL_WORK, Work
from squad_job.training.callbacks import Event, events_of_a_log, step_ended
from squad_job.training.evaluation import Evaluation
from squad_job.training.loader import Loader
from squad_job.training.schedule import Schedule
from squad_job.training.state import TrainState, load_saved_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run that is ready to train on any cluster."""

    state: TrainState
    task: Task
    data: QuestionSets
    stream: Stream
    batcher: Batcher
    split_among: Callable[[int], BatchSplit]  # from a number of ranks
    schedule: Schedule
    evaluation: Callable[..., Evaluation]  # from `run_windows` on a cluster
    before: Mapping[str, ScoreSheet]  # by set: the starting model's scores, if it could answer

    def log_summary(self) -> None:
        step, train, epoch_size = self.state.train_step, self.data.train, self.stream.epoch_size
        assert train
        count = len(train.windows)
        of_an_epoch = f", of which an epoch has {epoch_size}" if epoch_size < count else ""
        log.info(
            f"Run {self.state.run.paths.run_name}: {train.questions} questions make {count} windows{of_an_epoch}. It "
            f"takes {count_of(self.schedule.total_steps, 'step')}, each on {step.split}, with --batching "
            f"{step.execution.batching} in {step.execution.precision}"
        )
        if is_default(rate := self.state.settings.learning_rate) and not self.schedule.own:
            log.info(
                "The learning rate is %g, the default for this model and method. --learning_rate sets another", rate
            )


class Loop:
    """Every rank makes the same calls in the same order. The state changes only between two collectives."""

    def __init__(self, job: Job, cluster: Cluster, world: World) -> None:
        self._job, self._cluster, self._world, self._state = job, cluster, world, job.state
        self._step, self._progress, self._pending = job.state.train_step, job.state.progress, job.state.pending
        self._saver, self._throughput, self._settings = job.state.saver, job.state.throughput, job.state.settings
        # An evaluation can take longer than the notice that a spot instance gives.
        run = partial(run_windows, cluster=cluster, pace=Pace(before_round=self.stop_if_signalled))
        self.evaluation = job.evaluation(run)
        # Whether any rank has a callback that may make requests, one with on_step_end, and one with on_save.
        self._has_callbacks = self._has_step_callbacks = self._has_save_callbacks = False

    def take_over(self) -> bool:
        """Moves the step and the run's lock to this cluster. Returns whether it went on from an earlier one's state."""
        cluster = self._cluster
        with cluster.sharing_errors():
            self._step.use_cluster(cluster, self._job.split_among(cluster.size), self._progress.step, self._total_steps)
            if not cluster.is_rank_zero:
                self._saver.hand_back()
        cluster.on_rank_zero(self._saver.take_over)
        if cluster.has_begun_training:
            self._state.sync(cluster)
        return cluster.has_begun_training

    def train(self) -> None:
        """Trains from the state's step to the last."""
        job, step = self._job, self._step
        batcher = job.batcher.resized(step.split.batch_size, step.sample_batcher.grids)
        loader = Loader(batcher, step.split, job.stream, rank=self._cluster.rank, threads=step.execution.batches_ahead)
        self._begin_callbacks()
        self._log_evaluate_and_save()  # A checkpoint can be older than its step's evaluation.
        while not self._pending.is_last_step:
            requests = self._update(loader)
            if self._progress.step == 1:  # As Horovod advises, once the optimizer has its first state.
                self._cluster.broadcast([*(weight.variable for weight in step.trainable.weights), *step.variables()])
                step.trainable.update_model()
            self._save_if_due()
            self._stop_if_asked(requests)
            if Request.REGROUP in requests and not self._pending.is_last_step:
                raise HostsChanged
            self._log_evaluate_and_save()

    def score_final_model(self) -> int:
        """Runs the model to export over the held-out sets, and returns the step that it is from."""
        step = self._settle_on_model()
        self.evaluation.run_all_sets()
        if not self._job.task.compute_loss:
            self.evaluation.validation_tags()
        return step

    def stop_if_signalled(self) -> None:
        self._stop_if_asked(self._on_any_rank(self._my_requests()))

    def _settle_on_model(self) -> int:
        """Waits for the last checkpoint, loads the model to export if it is another, and returns that model's step."""
        progress, settings, cluster, flags = self._progress, self._settings, self._cluster, self._pending.flags
        with self._throughput.held_up_by("saving"):
            cluster.on_rank_zero(partial(self._saver.rotate, progress))
            cluster.on_rank_zero(self._saver.wait)
        best, flags.has_saved_last_step = progress.best_step, True
        if not settings.load_best_model_at_end or best is None or best == progress.step:
            return progress.step
        folder = cluster.on_rank_zero(partial(self._saver.checkpoints.best, best, settings.resume_from_checkpoint))
        if folder is None:
            if flags.is_loading_best_model:
                cluster.fail(JobError("The new rank 0 does not see the checkpoints. Put them on a shared disk."))
            return progress.step
        log.info("Loading the best model, from step %d", best)
        flags.is_loading_best_model = True
        load_saved_weights(cluster, self._step.trainable, folder)
        self.evaluation.model_changed()
        return best

    @property
    def _total_steps(self) -> int:
        return self._job.schedule.total_steps

    def _update(self, loader: Loader) -> Request:
        """Starts the next update, and returns the ranks' requests. It waits for the device only if work is due."""
        update, throughput, pending = self._progress.step, self._throughput, self._pending
        began, is_first = time.perf_counter(), throughput.is_first_step_of(self._step.trainable.phase(update))
        with throughput.held_up_by("data_wait"):
            rank_batch = loader.take(update)
        self._prefetch_after(update, loader)
        requests = self._step(rank_batch, update, self._job.schedule.rate(update), self._my_requests())
        pending.advance()
        self.evaluation.model_changed()
        if requests or is_first or pending.due:
            requests |= self._step.requests()
        throughput.count_step(time.perf_counter() - began, rank_batch, timed=not is_first)
        if Request.GIVE_UP not in requests:
            self._notify(step_ended, each_step=True)
            requests |= self._step.requests() if pending.due else Request(0)  # A callback may have asked for more.
        if Request.GIVE_UP in requests:
            raise self._state.diverged()
        pending.grant(requests)
        return requests

    def _prefetch_after(self, update: int, loader: Loader) -> None:
        last = min(update + self._step.execution.batches_ahead, self._total_steps - 1)
        for later in itertools.filterfalse(loader.is_prefetched, range(update + 1, last + 1)):
            loader.prefetch(later, partial(self._step.stage, update=later, rate=self._job.schedule.rate(later)))

    def _log_evaluate_and_save(self) -> None:
        """Does all that is due at this step. Any of it can lead a callback to ask for more."""
        while self._pending.due:
            self._log_and_evaluate()
            if Work.SAVE in self._pending.due:
                self._save()

    def _log_and_evaluate(self) -> None:
        """Makes one entry in the log. It changes nothing until all is measured, as a rank may be lost meanwhile."""
        progress, pending, metric = self._progress, self._pending, self._settings.metric_for_best_model
        scores = self._score(pending.due)
        if Work.EVALUATE in pending.due and metric not in scores and not metric.startswith("val_"):
            error = InputError(f"--metric_for_best_model is {metric}, but an evaluation gives {', '.join(scores)}.")
            self._cluster.fail(error)
        is_best = metric in scores and progress.is_new_best(scores[metric], minimise=metric.endswith("_loss"))
        if metric in scores:
            if not is_best and progress.evaluations_since_best + 1 == self._settings.early_stopping_patience:
                log.info("Stopping early: %s has not improved since step %s", metric, progress.best_step)
                scores |= self._score(ALL_WORK)  # as at any last step
            progress.note_evaluation(scores[metric], is_best=is_best)
            pending.grant(Request.SAVE if is_best else Request(0))
        tags = (self._training_tags() if Work.LOG in pending.due else {}) | scores
        pending.note_done(pending.due & ~Work.SAVE)
        if tags:
            progress.record(tags)
            self._notify(*events_of_a_log(tags))
            if self._cluster.is_elastic:  # A successor of rank 0 continues the same runs on the trackers' servers.
                states = self._cluster.on_rank_zero(partial(self._state.callbacks.states, only_trackers=True))
                progress.take_callback_states(states)
        if is_best and pending.is_saved:
            self._cluster.on_rank_zero(self._save_on_rank_zero)

    def _score(self, work: Work) -> dict[str, float]:
        """Returns the held-out metrics that `work` calls for."""
        try:
            tags = self.evaluation.validation_tags() if Work.VALIDATE in work else {}
            if Work.EVALUATE in work:
                self.evaluation.run_all_sets()
                tags = tags | self._cluster.on_rank_zero(self.evaluation.evaluation_tags)
                self._state.for_callbacks.answers = self.evaluation.scored_answers()
            return tags
        except NotFinite:
            raise self._state.diverged() from None

    def _training_tags(self) -> dict[str, float]:
        """Returns the training metrics since the last log, and adds their loss to the run's total."""
        progress = self._progress
        with self._throughput.held_up_by("logging"):
            tags, terms = self._step.take_metrics()
        progress.loss_sum += tags.get("train_loss", 0) * terms
        progress.loss_terms += terms
        return {
            "epoch": progress.step * progress.global_batch / self._job.stream.epoch_size,
            "learning_rate": self._job.schedule.rate(progress.step - 1),
            **tags,
            **self._throughput.take_tags(),
        }

    def _save_if_due(self) -> None:
        if self._pending.save_is_routine and self._cluster.any([self._saver.put_off_if_busy()])[0]:
            self._pending.put_off_save()
        if Work.SAVE in self._pending.due:
            self._save()

    def _save(self) -> None:
        with self._throughput.held_up_by("saving"):
            self._cluster.confirm_collectives()  # Or a lost rank's half-summed update could be saved.
            self._cluster.on_rank_zero(self._save_on_rank_zero)
        self._pending.note_done(Work.SAVE)
        self._notify(lambda callback, run: callback.on_save(run, self._saver.checkpoints.path(self._progress.step)))

    def _save_on_rank_zero(self) -> None:
        """Starts this step's checkpoint. If it has one, from before it was found best, only the rotation is redone."""
        progress = self._progress
        if self._pending.is_saved or self._saver.has(progress.step):
            self._saver.rotate(progress)
        else:
            self._state.save()
        # If rank 0 were lost with a best model half written, no rank that had trained on could save it again.
        if self._has_save_callbacks or (self._cluster.is_elastic and progress.best_step == progress.step):
            self._saver.wait()

    def _begin_callbacks(self) -> None:
        """Calls `on_train_begin` on the callbacks that are new to the run. Ranks need not have the same ones."""
        callbacks, cluster = self._state.callbacks, self._cluster
        self._state.for_callbacks.rank = cluster.rank
        mine = (callbacks.can_steer, callbacks.listen_to("on_step_end"), callbacks.listen_to("on_save"))
        self._has_callbacks, self._has_step_callbacks, self._has_save_callbacks = cluster.any(mine)
        new = list(map(id, callbacks.enlist(self._progress.callbacks, with_trackers=cluster.is_rank_zero)))
        self._notify(lambda callback, run: callback.on_train_begin(run) if id(callback) in new else None)

    def _notify(self, *events: Event, each_step: bool = False) -> None:
        """Tells the callbacks, and grants what those of any rank ask for. If one of them fails, every rank does."""
        cluster, shown = self._cluster, self._state.for_callbacks
        may_ask = self._has_step_callbacks if each_step else self._has_callbacks
        with self._throughput.held_up_by("logging"):
            self._state.run.lock.require_not_taken_over()
            try:
                self._state.notify(*events)
            except Exception as error:
                if may_ask:
                    self._on_any_rank(Request.GIVE_UP)
                    cluster.gather(f"A callback on rank {cluster.rank} raised {error!r}.")
                raise
            if may_ask:
                requests, shown._requests = self._on_any_rank(shown._requests), Request(0)
                if Request.GIVE_UP in requests:
                    raise JobError(min(filter(None, cluster.gather(None))))
                self._pending.grant(requests)

    def _my_requests(self) -> Request:
        if not self._cluster.is_rank_zero:
            return self._state.signalled
        regroup = Request.REGROUP if self._world.hosts_have_changed else Request(0)
        return self._state.signalled | self._saver.requests() | regroup

    def _on_any_rank(self, mine: Request) -> Request:
        """Returns the union of all ranks' requests."""
        return Request(sum(itertools.compress(Request, self._cluster.any([each in mine for each in Request]))))

    def _stop_if_asked(self, requests: Request) -> None:
        """Saves and stops. In an elastic job, a SIGTERM stops only the ranks that got it."""
        if not (stop := requests.stop_error):
            return
        cluster = self._cluster
        if not self._pending.is_saved:
            self._save()
        is_for_all = cluster.on_rank_zero(self._saver.acknowledge_stop) or Request.INTERRUPT in requests
        is_leaving = is_for_all or bool(self._state.signalled)
        if not cluster.is_elastic or all(cluster.gather(is_leaving)):
            raise stop(f"Stopped and saved at step {self._progress.step}. Run the same command again to resume.")
        if is_leaving:
            name = cluster.members[cluster.rank].name
            raise stop(f"{name} was told to stop, and leaves the run to the others.").alone()
        raise HostsChanged


@contextmanager
def supervising(job: Job, world: World, *, ends_the_process: bool) -> Iterator[None]:
    """Turns a signal to stop into a request until the outputs are written, and then ends the callbacks."""
    state = job.state

    def note_signal(request: Request) -> None:
        state.signalled = state.signalled or request  # horovodrun follows a Ctrl-C with a SIGTERM of its own.

    def end_callbacks() -> None:
        """Uses no collective, as the other ranks may have gone. A run that was taken over leaves the logs alone."""
        state.callbacks.end(state.for_callbacks, with_trackers=not state.run.lock.was_taken_over)

    with handling_stop_signals(note_signal):
        try:
            yield
        except BaseException as error:
            is_a_stop = isinstance(error, Terminated | Interrupted | KeyboardInterrupt)
            state.for_callbacks.status = "killed" if is_a_stop else "failed"
            end_callbacks()
            raise
        state.for_callbacks.status = "finished"
        end_callbacks()
        if ends_the_process:  # Its work is done, and it must not be taken for one that was stopped.
            on_stop_signals(signal.SIG_IGN)
        else:  # A program that called us must not miss a signal that came during the export.
            Loop(job, world.cluster, world).stop_if_signalled()
