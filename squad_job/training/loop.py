"""The training loop."""

import itertools
import logging
import time

from squad_job.errors import InputError, Interrupted, NotFinite, Terminated
from squad_job.model.export import Exporter
from squad_job.training.agenda import Agenda
from squad_job.training.feed import Feed
from squad_job.training.finishing import finish_run
from squad_job.training.held_out import HeldOut
from squad_job.training.loss_scale import is_scaled
from squad_job.training.notifier import Notifier
from squad_job.training.plan import Due
from squad_job.training.preparation import Prepared
from squad_job.training.publishing import with_settings
from squad_job.training.signals import Request, StopSignals, ignore_stop_signals
from squad_job.training.throughput import Throughput

log = logging.getLogger(__name__)


class Loop:
    """Every rank runs the same calls in the same order. What only rank 0 does goes through `from_first`."""

    def __init__(self, prepared: Prepared) -> None:
        bench, progress = prepared.bench, prepared.progress
        self._prepared, self._run, self._progress = prepared, prepared.run, progress
        self._config, self._cluster, self._model = bench.config, bench.cluster, bench.load_model()
        self._trainable, self._step = prepared.learning.trainable, prepared.step
        self._feed = Feed(prepared.learning.batcher, prepared.split, seed=self._config.seed, rank=self._cluster.rank)
        self._held_out = HeldOut(bench, prepared.evaluator, prepared.held_out, self._stop_if_signalled)
        self._throughput = Throughput(progress)
        self._signals = StopSignals()
        self._agenda = Agenda(
            progress,
            prepared.cadence,
            total_steps=prepared.schedule.total_steps,
            patience=self._config.early_stopping_patience,
            resumed=prepared.checkpoint is not None,
        )
        self._notify = Notifier(prepared, self._agenda, self._throughput, self._step.graph)
        self._exporter = Exporter(self._model, bench.tokenizer)

    def run(self) -> dict[str, float]:
        with self._signals.catching():
            self._resume()
            try:
                self._begin()
                self._report()  # A checkpoint can be older than its step's evaluation.
                while not self._agenda.done:
                    requests = self._update()
                    if self._progress.step == 1:
                        self._broadcast()
                    self._put_off_save_if_busy()
                    if self._agenda.due.save or Request.SAVE in requests:
                        self._save()
                    self._obey(requests)
                    self._report()
                scores = self._finish()
            except BaseException as error:
                self._notify.end(killed=isinstance(error, Terminated | Interrupted | KeyboardInterrupt))
                raise
            self._notify.end(scores)
            if self._prepared.rules.ends_the_process:
                ignore_stop_signals()
            else:  # A program that called us must not miss a signal that came during the export.
                self._stop_if_signalled()
            return scores

    def _resume(self) -> None:
        """Leaves every rank with rank 0's weights, and on a resume with its optimizer and its callbacks' state too."""
        self._cluster.broadcast(self._model.weights)
        if checkpoint := self._prepared.checkpoint:
            log.info("Resuming from step %d: %s", self._progress.step, checkpoint.folder)
            self._cluster.from_first(lambda: checkpoint.restore_step(self._step.state()))
            self._cluster.broadcast(self._step.variables())
            self._step.loss_scale.resume(was_dynamic=is_scaled(self._progress.precision, checkpoint.record["settings"]))
            self._trainable.load(checkpoint.folder)
            self._prepared.callbacks.load_states(self._progress.callbacks)
        else:
            self._trainable.begin()

    def _broadcast(self) -> None:
        self._cluster.broadcast([*(weight.variable for weight in self._trainable.weights), *self._step.variables()])
        self._trainable.update_model()

    def _begin(self) -> None:
        prepared, places = self._prepared, self._prepared.places
        log.info(
            "Run %s: %d questions in %d windows, %d steps of %s, %s in %s",
            *(places.run_name, prepared.train.questions, len(prepared.train.windows), prepared.schedule.total_steps),
            *(prepared.split, prepared.execution.batching, prepared.execution.precision),
        )
        self._cluster.from_first(self._run.begin)
        self._notify(lambda callback, run: callback.on_train_begin(run))

    def _update(self) -> Request:
        """Waits for the device only if there is something to do before the next update."""
        update, throughput = self._progress.step, self._throughput
        began, is_first = time.perf_counter(), throughput.is_first_step_of(self._trainable.phase(update))
        with throughput.held_up_by("data_wait"):
            share = self._feed.take(update)
        requests = self._step(share, update, self._prepared.schedule.rate(update), self._my_requests())
        self._progress.step += 1
        self._held_out.model_changed()
        if requests or is_first or self._agenda.due:
            requests |= self._step.requests()
        throughput.count_step(time.perf_counter() - began, share, timed=not is_first)
        if Request.GIVE_UP not in requests:
            self._notify.step_ended()
            requests |= self._step.requests() if self._agenda.due else Request(0)  # A callback may have asked for more.
        if Request.GIVE_UP in requests:
            raise self._diverged()
        return requests

    def _report(self) -> None:
        """Logs, validates, evaluates and saves as due. Each can lead a callback to ask for more."""
        handled = Due(False, False, False, False)
        while (due := self._agenda.due) != handled:
            self._measure(due)
            if self._agenda.due.save:
                self._save()
            handled = due

    def _measure(self, due: Due) -> None:
        """Makes one entry in the log."""
        progress, metric = self._progress, self._config.metric_for_best_model
        scores = self._score(due)
        if due.evaluate and metric not in scores and not metric.startswith("val_"):
            raise InputError(f"--metric_for_best_model is {metric}, but an evaluation gives {', '.join(scores)}.")
        if metric in scores and progress.judge(scores[metric], minimise=metric.endswith("_loss")):
            self._agenda.want_save()
            if self._agenda.is_saved:
                self._cluster.from_first(lambda: self._run.rotate(progress))
        if metric in scores and progress.evaluations_since_best == self._config.early_stopping_patience:
            log.info("Stopping early: %s has not improved since step %s", metric, progress.best_step)
        scores |= self._score(self._agenda.due)
        if tags := (self._training_tags() if self._agenda.due.log else {}) | scores:
            progress.record(tags)
            self._notify(lambda callback, run: callback.on_log(run, dict(tags)))
        if scores:
            self._notify(lambda callback, run: callback.on_evaluate(run, dict(scores)))

    def _score(self, due: Due) -> dict[str, float]:
        try:
            tags = self._held_out.validation_tags() if due.validate else {}
            if due.evaluate:
                tags = tags | self._held_out.evaluation_tags()
                self._notify.state.answers = self._held_out.marked_answers()
            return tags
        except NotFinite:
            raise self._diverged() from None

    def _training_tags(self) -> dict[str, float]:
        progress = self._progress
        with self._throughput.held_up_by("logging"):
            tags, terms = self._step.take_metrics()
        progress.loss_sum += tags.get("train_loss", 0) * terms
        progress.loss_terms += terms
        return {
            "epoch": progress.step * progress.global_batch / len(self._prepared.train.windows),
            "learning_rate": self._prepared.schedule.rate(progress.step - 1),
            **tags,
            **self._throughput.take_tags(),
        }

    def _put_off_save_if_busy(self) -> None:
        if self._agenda.save_is_routine and self._cluster.any([self._run.put_off_if_busy()])[0]:
            self._agenda.put_off_save()

    def _save(self) -> None:
        progress = self._progress
        if self._agenda.is_saved:
            return

        def save() -> None:
            progress.take_callback_states(self._prepared.callbacks.states())
            weights = with_settings(self._trainable.snapshot(self._exporter), self._prepared.record["settings"])
            self._run.save(progress, self._step.state(), weights)
            if self._notify.awaits_saves:
                self._run.finish_saving()

        with self._throughput.held_up_by("saving"):
            if not self._cluster.from_first(self._step.gives_finite_loss):
                raise self._diverged()
            self._cluster.from_first(save)
        self._agenda.note_saved()
        self._notify(lambda callback, run: callback.on_save(run, self._run.checkpoint_path(progress.step)))

    def _my_requests(self) -> Request:
        return self._signals.received | (self._run.requests() if self._cluster.is_first else Request(0))

    def _stop_if_signalled(self) -> None:
        """An evaluation can take longer than the notice that a spot instance gives."""
        stops, mine = (Request.TERMINATE, Request.INTERRUPT), self._my_requests()
        self._obey(Request(sum(itertools.compress(stops, self._cluster.any([stop in mine for stop in stops])))))

    def _obey(self, requests: Request) -> None:
        if stop := requests.stop_error:
            self._save()
            self._cluster.from_first(self._run.acknowledge_stop)
            raise stop(f"Stopped and saved at step {self._progress.step}. Run the same command again to resume.")

    def _diverged(self) -> NotFinite:
        narrow = ", or use --precision bf16 or fp32" if self._progress.precision == "fp16" else ""
        return NotFinite(
            f"The loss is not finite at step {self._progress.step}, so nothing is saved from it. In a new run, lower "
            f"--learning_rate or lengthen the warmup{narrow}."
        )

    def _finish(self) -> dict[str, float]:
        scores = finish_run(self._prepared, self._held_out, self._throughput, self._exporter)
        self._notify.state.answers = self._held_out.marked_answers()
        return scores
