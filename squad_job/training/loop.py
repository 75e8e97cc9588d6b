"""The training loop."""

import itertools
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from squad_job.config.groups import LoopSettings
from squad_job.errors import InputError, Interrupted, JobError, NotFinite, Terminated
from squad_job.inference.answerer import Answerer
from squad_job.model.export import Exporter
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runs.checkpoints.saver import Saver
from squad_job.runtime.cluster import Cluster, HostsChanged
from squad_job.runtime.signals import Request, handling_stop_signals, on_stop_signals
from squad_job.training.cadence import PendingWork, Work
from squad_job.training.callbacks import Event, Notifier, events_of_a_log, step_ended
from squad_job.training.loader import Loader
from squad_job.training.loss_scale import is_scaled
from squad_job.training.relay import Relay
from squad_job.training.schedule import Schedule
from squad_job.training.step import TrainStep
from squad_job.training.throughput import Throughput

log = logging.getLogger(__name__)


class Loop:
    """Every rank runs the same calls in the same order. What only rank 0 does goes through `on_rank_zero`."""

    def __init__(
        self,
        step: TrainStep,
        schedule: Schedule,
        progress: Progress,
        answerer: Answerer,
        exporter: Exporter,
        saver: Saver,
        notifier: Notifier,
        cluster: Cluster,
        settings: LoopSettings,
    ) -> None:
        self._step, self._schedule, self._progress = step, schedule, progress
        self._answerer, self._exporter, self._saver, self._notifier = answerer, exporter, saver, notifier
        self._cluster, self._settings, self._trainable = cluster, settings, step.trainable
        self._pending = PendingWork(progress, settings, schedule.total_steps)
        self.throughput = Throughput(progress)
        self.relay = Relay(step, progress, self._pending, self.throughput, saver, notifier, cluster)
        self._signalled, self._has_begun = Request(0), False
        answerer.between_rounds = self._stop_if_signalled

    def run(self, loader: Loader) -> None:
        """From wherever the ranks have come to, after `resume` or the relay's `catch_up`."""
        if not self.relay.is_whole:
            self.relay.begin()
        self._loader, beginning = loader, self._notifier.enlist(self._progress.callbacks)
        self._has_begun = True
        self._answerer.model_changed()  # Ranks that kept unlike passes would make unlike calls.
        self._notify(beginning)
        self._log_evaluate_and_save()  # A checkpoint can be older than its step's evaluation.
        while not self._pending.is_last_step:
            requests = self._update()
            if self._progress.step == 1:  # As Horovod advises, once the optimizer has its first state.
                self._broadcast()
            self._save_if_due()
            self._stop_if_asked(requests)
            if Request.REGROUP in requests and not self._pending.is_last_step:
                raise HostsChanged
            self._log_evaluate_and_save()

    def wait_for_ranks(self, seconds: float) -> None:
        """On each rank alone, over and over while the ranks meet."""
        self.relay.wait_for_ranks(seconds, self._signalled, self._start_saving)

    def resume(self, checkpoint: Checkpoint | None) -> None:
        """Leaves every rank with rank 0's weights, and on a resume with its optimizer and its callbacks' state too."""
        self._cluster.broadcast(self._trainable.model.variables)
        if checkpoint is None:
            self._trainable.begin()
            return
        log.info("Resuming from step %d: %s", self._progress.step, checkpoint.folder)
        self._cluster.on_rank_zero(lambda: checkpoint.restore(self._step.state()))
        self._cluster.broadcast(self._step.variables())
        self._step.loss_scale.resume(was_dynamic=is_scaled(self._progress.precision, checkpoint.record["settings"]))
        self._trainable.load(checkpoint.folder)
        self._pending.resume()

    def settle_on_model(self) -> int:
        """After `run`, loads the best model if that is the one to export. Returns the step that the model is from."""
        progress, settings, cluster = self._progress, self._settings, self._cluster
        with self.throughput.held_up_by("saving"):
            cluster.on_rank_zero(lambda: self._saver.rotate(progress))
            cluster.on_rank_zero(self._saver.wait)
        best, self._pending.is_sealed = progress.best_step, True
        if not settings.load_best_model_at_end or best is None or best == progress.step:
            return progress.step
        folder = cluster.on_rank_zero(lambda: self._saver.checkpoints.best(best, settings.resume_from_checkpoint))
        if folder is None:
            if self._pending.has_left_last_model:
                cluster.fail(JobError("The new rank 0 does not see the checkpoints. Put them on a shared disk."))
            return progress.step
        log.info("Loading the best model, from step %d", best)
        self._pending.has_left_last_model = True
        self._trainable.load(folder)
        self._answerer.model_changed()
        return best

    def note_results(self, scores: dict[str, float]) -> None:
        """Of the exported model, for the callbacks."""
        self._notifier.state.results, self._notifier.state.answers = dict(scores), self._answerer.scored_answers()

    @contextmanager
    def supervising(self, *, ends_the_process: bool) -> Iterator[None]:
        """Until the outputs are written, a signal to stop is a request. The callbacks then hear how the run ended."""
        with handling_stop_signals(self._note_signal):
            try:
                yield
            except BaseException as error:
                if self._has_begun:
                    self._notifier.end(
                        "killed" if isinstance(error, Terminated | Interrupted | KeyboardInterrupt) else "failed"
                    )
                raise
            self._notifier.end("finished")
            if ends_the_process:  # Its work is done, and it must not be taken for one that was stopped.
                on_stop_signals(signal.SIG_IGN)
            else:  # A program that called us must not miss a signal that came during the export.
                self._stop_if_signalled()

    def _update(self) -> Request:
        """Waits for the device only if there is something to do before the next update."""
        update, throughput, pending = self._progress.step, self.throughput, self._pending
        began, is_first = time.perf_counter(), throughput.is_first_step_of(self._trainable.phase(update))
        with throughput.held_up_by("data_wait"):
            rank_batch = self._loader.take(update)
        self._prefetch_after(update)
        requests = self._step(rank_batch, update, self._schedule.rate(update), self._my_requests())
        pending.advance()
        self._answerer.model_changed()
        if requests or is_first or pending.due:
            requests |= self._step.requests()
        throughput.count_step(time.perf_counter() - began, rank_batch, timed=not is_first)
        if Request.GIVE_UP not in requests:
            self._notify(step_ended, each_step=True)
            requests |= self._step.requests() if pending.due else Request(0)  # A callback may have asked for more.
        if Request.GIVE_UP in requests:
            raise self._diverged()
        pending.grant(requests)
        return requests

    def _prefetch_after(self, update: int) -> None:
        last = min(update + self._step.execution.batches_ahead, self._schedule.total_steps - 1)
        for later in itertools.filterfalse(self._loader.is_prefetched, range(update + 1, last + 1)):
            self._loader.prefetch(later, partial(self._step.stage, update=later, rate=self._schedule.rate(later)))

    def _broadcast(self) -> None:
        self._cluster.broadcast([*(weight.variable for weight in self._trainable.weights), *self._step.variables()])
        self._trainable.update_model()

    def _log_evaluate_and_save(self) -> None:
        """As each is due. Any of them can lead a callback to ask for more."""
        while self._pending.due:
            self._measure()
            if Work.SAVE in self._pending.due:
                self._save()

    def _measure(self) -> None:
        """Makes one entry in the log. It changes nothing until all is measured, as a rank may be lost meanwhile."""
        progress, pending, metric = self._progress, self._pending, self._settings.metric_for_best_model
        scores = self._score(pending.due)
        if Work.EVALUATE in pending.due and metric not in scores and not metric.startswith("val_"):
            raise InputError(f"--metric_for_best_model is {metric}, but an evaluation gives {', '.join(scores)}.")
        is_best = metric in scores and progress.is_new_best(scores[metric], minimise=metric.endswith("_loss"))
        if metric in scores:
            if not is_best and progress.evaluations_since_best + 1 == self._settings.early_stopping_patience:
                log.info("Stopping early: %s has not improved since step %s", metric, progress.best_step)
                scores |= self._score(Work(sum(Work)))  # All is due at the last step.
            progress.note_evaluation(scores[metric], is_best=is_best)
            pending.grant(Request.SAVE if is_best else Request(0))
        tags = (self._training_tags() if Work.LOG in pending.due else {}) | scores
        pending.note_done(pending.due & ~Work.SAVE)
        if tags:
            progress.record(tags)
            self._notify(*events_of_a_log(tags))
            self.relay.share_trackers_states()
        if is_best and pending.is_saved:
            self._cluster.on_rank_zero(self._complete_save)

    def _score(self, work: Work) -> dict[str, float]:
        try:
            tags = self._answerer.validation_tags() if Work.VALIDATE in work else {}
            if Work.EVALUATE in work:
                tags = tags | self._answerer.evaluation_tags()
                self._notifier.state.answers = self._answerer.scored_answers()
            return tags
        except NotFinite:
            raise self._diverged() from None

    def _training_tags(self) -> dict[str, float]:
        progress = self._progress
        with self.throughput.held_up_by("logging"):
            tags, terms = self._step.take_metrics()
        progress.loss_sum += tags.get("train_loss", 0) * terms
        progress.loss_terms += terms
        return {
            "epoch": progress.step * progress.global_batch / self._loader.stream.epoch_size,
            "learning_rate": self._schedule.rate(progress.step - 1),
            **tags,
            **self.throughput.take_tags(),
        }

    def _save_if_due(self) -> None:
        if self._pending.save_is_routine and self._cluster.any([self._saver.put_off_if_busy()])[0]:
            self._pending.put_off_save()
        if Work.SAVE in self._pending.due:
            self._save()

    def _save(self) -> None:
        with self.throughput.held_up_by("saving"):
            self._cluster.confirm_collectives()  # Or a lost rank's half-summed update could be saved.
            self._cluster.on_rank_zero(self._complete_save)
        self._pending.note_done(Work.SAVE)
        self._notify(lambda callback, run: callback.on_save(run, self._saver.checkpoints.path(self._progress.step)))

    def _complete_save(self) -> None:
        """The step may have its checkpoint already, from before it was found best or from a change of ranks."""
        if self._pending.is_saved or self._saver.has(self._progress.step):
            self._saver.rotate(self._progress)
        else:
            self._start_saving()
        if self._notifier.awaits_saves or self.relay.awaits_this_save:
            self._saver.wait()

    def _start_saving(self) -> None:
        if not self._step.gives_finite_loss():
            raise self._diverged()
        self._progress.take_callback_states(self._notifier.callbacks.states())
        self._saver.save(self._progress, self._step.state(), self._trainable.snapshot(self._exporter))

    def _notify(self, *events: Event, each_step: bool = False) -> None:
        self._notifier.state.step = self._progress.step
        with self.throughput.held_up_by("logging"):
            self._pending.grant(self._notifier.tell(*events, each_step=each_step))

    def _note_signal(self, request: Request) -> None:
        # The first signal decides: horovodrun follows a Ctrl-C with a SIGTERM of its own.
        self._signalled = self._signalled or request

    def _my_requests(self) -> Request:
        if not self._cluster.is_rank_zero:
            return self._signalled
        return self._signalled | self._saver.requests() | Request(Request.REGROUP * self._cluster.hosts_have_changed)

    def _stop_if_signalled(self) -> None:
        """An evaluation can take longer than the notice that a spot instance gives."""
        self._stop_if_asked(self._my_requests().on_any_rank(self._cluster))

    def _stop_if_asked(self, requests: Request) -> None:
        if stop := requests.stop_error:
            if not self._pending.is_saved:
                self._save()
            is_for_all = self._cluster.on_rank_zero(self._saver.acknowledge_stop) or Request.INTERRUPT in requests
            reason = stop(f"Stopped and saved at step {self._progress.step}. Run the same command again to resume.")
            self._cluster.stop(reason, is_leaving=is_for_all or bool(self._signalled))

    def _diverged(self) -> NotFinite:
        narrow = ", or use --precision bf16 or fp32" if self._progress.precision == "fp16" else ""
        return NotFinite(
            f"The loss is not finite at step {self._progress.step}, so nothing is saved from it. In a new run, lower "
            f"--learning_rate or lengthen the warmup{narrow}."
        )
