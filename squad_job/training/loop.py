"""The training loop."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from squad_job.config.groups import LoopSettings
from squad_job.errors import InputError, Interrupted, NotFinite, Terminated
from squad_job.inference.answerer import Answerer
from squad_job.model.export import Exporter
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runs.checkpoints.saver import Saver
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.signals import Request, handling_stop_signals, on_stop_signals
from squad_job.training.cadence import PendingWork, Work
from squad_job.training.callbacks import Event, Notifier
from squad_job.training.loader import Loader
from squad_job.training.loss_scale import is_scaled
from squad_job.training.schedule import Schedule
from squad_job.training.step import TrainStep
from squad_job.training.throughput import Throughput

log = logging.getLogger(__name__)


class Loop:
    """Every rank runs the same calls in the same order. What only rank 0 does goes through `on_rank_zero`."""

    def __init__(
        self,
        step: TrainStep,
        loader: Loader,
        schedule: Schedule,
        progress: Progress,
        answerer: Answerer,
        exporter: Exporter,
        saver: Saver,
        notifier: Notifier,
        cluster: Cluster,
        settings: LoopSettings,
    ) -> None:
        self._step, self._loader, self._schedule, self._progress = step, loader, schedule, progress
        self._answerer, self._exporter, self._saver, self._notifier = answerer, exporter, saver, notifier
        self._cluster, self._settings, self._trainable = cluster, settings, step.trainable
        self._pending = PendingWork(progress, settings, schedule.total_steps)
        self.throughput = Throughput(progress)
        self._signalled, self._has_begun = Request(0), False
        answerer.between_rounds = self._stop_if_signalled

    def run(self) -> None:
        self._has_begun = True
        self._notify(lambda callback, run: callback.on_train_begin(run))
        self._log_evaluate_and_save()  # A checkpoint can be older than its step's evaluation.
        while not self._pending.is_last_step:
            requests = self._update()
            if self._progress.step == 1:  # As Horovod advises, once the optimizer has its first state.
                self._broadcast()
            self._save_if_due()
            self._stop_if_asked(requests)
            self._log_evaluate_and_save()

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
        self._notifier.callbacks.load_states(self._progress.callbacks)
        self._pending.resume()

    def settle_on_model(self) -> int:
        """After `run`, loads the best model if that is the one to export. Returns the step that the model is from."""
        progress, settings, cluster = self._progress, self._settings, self._cluster
        with self.throughput.held_up_by("saving"):
            cluster.on_rank_zero(lambda: self._saver.rotate(progress))
            cluster.on_rank_zero(self._saver.wait)
        best = progress.best_step
        if not settings.load_best_model_at_end or best is None or best == progress.step:
            return progress.step
        folder = cluster.on_rank_zero(lambda: self._saver.checkpoints.best(best, settings.resume_from_checkpoint))
        if folder is None:
            return progress.step
        log.info("Loading the best model, from step %d", best)
        self._trainable.load(folder)
        self._answerer.model_changed()
        return best

    @contextmanager
    def supervising(self, *, ends_the_process: bool) -> Iterator[None]:
        """Until the outputs are written, a signal to stop is a request. The callbacks then hear how the run ended."""
        with handling_stop_signals(self._note_signal):
            try:
                yield
                self._notifier.state.results = dict(self._answerer.scores())
                self._notifier.state.answers = self._answerer.marked_answers()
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
        requests = self._step(rank_batch, update, self._schedule.rate(update), self._my_requests())
        pending.advance()
        self._answerer.model_changed()
        if requests or is_first or pending.due:
            requests |= self._step.requests()
        throughput.count_step(time.perf_counter() - began, rank_batch, timed=not is_first)
        if Request.GIVE_UP not in requests:
            self._notify(lambda callback, run: callback.on_step_end(run), each_step=True)
            requests |= self._step.requests() if pending.due else Request(0)  # A callback may have asked for more.
        if Request.GIVE_UP in requests:
            raise self._diverged()
        pending.grant(requests)
        return requests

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
        """Makes one entry in the log."""
        progress, pending, metric = self._progress, self._pending, self._settings.metric_for_best_model
        scores = self._score()
        if Work.EVALUATE in pending.due and metric not in scores and not metric.startswith("val_"):
            raise InputError(f"--metric_for_best_model is {metric}, but an evaluation gives {', '.join(scores)}.")
        if metric in scores and progress.judge(scores[metric], minimise=metric.endswith("_loss")):
            pending.grant(Request.SAVE)
            if pending.is_saved:
                self._cluster.on_rank_zero(lambda: self._saver.rotate(progress))
        if metric in scores and progress.evaluations_since_best == self._settings.early_stopping_patience:
            log.info("Stopping early: %s has not improved since step %s", metric, progress.best_step)
            scores |= self._score()  # All is due at the last step.
        tags = (self._training_tags() if Work.LOG in pending.due else {}) | scores
        pending.note_done(pending.due & ~Work.SAVE)
        if tags:
            progress.record(tags)
            self._notify(lambda callback, run: callback.on_log(run, dict(tags)))
        if scores:
            self._notify(lambda callback, run: callback.on_evaluate(run, dict(scores)))

    def _score(self) -> dict[str, float]:
        try:
            tags = self._answerer.validation_tags() if Work.VALIDATE in self._pending.due else {}
            if Work.EVALUATE in self._pending.due:
                tags = tags | self._answerer.evaluation_tags()
                self._notifier.state.answers = self._answerer.marked_answers()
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
        progress, saver = self._progress, self._saver

        def save() -> None:
            progress.take_callback_states(self._notifier.callbacks.states())
            saver.save(progress, self._step.state(), self._trainable.snapshot(self._exporter))
            if self._notifier.awaits_saves:
                saver.wait()

        with self.throughput.held_up_by("saving"):
            if not self._cluster.on_rank_zero(self._step.gives_finite_loss):
                raise self._diverged()
            self._cluster.on_rank_zero(save)
        self._pending.note_done(Work.SAVE)
        self._notify(lambda callback, run: callback.on_save(run, saver.checkpoints.path(progress.step)))

    def _notify(self, event: Event, *, each_step: bool = False) -> None:
        self._notifier.state.step = self._progress.step
        with self.throughput.held_up_by("logging"):
            self._pending.grant(self._notifier.tell(event, each_step=each_step))

    def _note_signal(self, request: Request) -> None:
        # The first signal decides: horovodrun follows a Ctrl-C with a SIGTERM of its own.
        self._signalled = self._signalled or request

    def _my_requests(self) -> Request:
        return self._signalled | (self._saver.requests() if self._cluster.is_rank_zero else Request(0))

    def _stop_if_signalled(self) -> None:
        """An evaluation can take longer than the notice that a spot instance gives."""
        self._stop_if_asked(self._my_requests().on_any_rank(self._cluster))

    def _stop_if_asked(self, requests: Request) -> None:
        if stop := requests.stop_error:
            if not self._pending.is_saved:
                self._save()
            self._cluster.on_rank_zero(self._saver.acknowledge_stop)
            raise stop(f"Stopped and saved at step {self._progress.step}. Run the same command again to resume.")

    def _diverged(self) -> NotFinite:
        narrow = ", or use --precision bf16 or fp32" if self._progress.precision == "fp16" else ""
        return NotFinite(
            f"The loss is not finite at step {self._progress.step}, so nothing is saved from it. In a new run, lower "
            f"--learning_rate or lengthen the warmup{narrow}."
        )
