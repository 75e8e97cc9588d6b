"""The training loop."""

import logging
import time
from collections.abc import Callable
from functools import cached_property

from squad_job.errors import InputError, Interrupted, JobError, NotFinite, Terminated
from squad_job.files import write_json, write_text
from squad_job.model.export import Exporter
from squad_job.training.callbacks import Callback, RunState
from squad_job.training.feed import Feed
from squad_job.training.held_out import HeldOut
from squad_job.training.model_card import model_card
from squad_job.training.plan import Due
from squad_job.training.preparation import Prepared
from squad_job.training.publishing import with_settings
from squad_job.training.signals import Request, StopSignals
from squad_job.training.step import TrainStep
from squad_job.training.throughput import Throughput

log = logging.getLogger(__name__)


class Loop:
    """Every rank runs the same calls in the same order. What only rank 0 does goes through `from_first`."""

    def __init__(self, prepared: Prepared) -> None:
        bench, places, execution, split = prepared.bench, prepared.places, prepared.execution, prepared.split
        self._prepared, self._run, self._progress = prepared, prepared.run, prepared.progress
        self._config, self._cluster, self._model = bench.config, bench.cluster, bench.load_model()
        self._callbacks = callbacks = prepared.callbacks
        # The ranks need not all have the same callbacks.
        needs = self._cluster.gather((callbacks.can_steer, callbacks.await_saves))
        self._confer, self._await_saves = map(any, zip(*needs, strict=True))
        self._trainable = prepared.learning.trainable
        self._step = TrainStep(prepared.learning, self._config, execution, split, self._cluster, bench.parts.optimizer)
        self._feed = Feed(prepared.learning.batcher, split, seed=self._config.seed, rank=self._cluster.rank)
        self._evaluator = bench.evaluator(execution)
        self._held_out = HeldOut(bench, self._evaluator, prepared.held_out, self._stop_if_signalled)
        self._throughput = Throughput(self._progress)
        self._signals = StopSignals()
        self._saved_step = self._progress.step if prepared.checkpoint else None
        self._wanted_step: int | None = None  # the latest at which a callback or a new best called for a save
        self._state = RunState(
            *(places.run_name, self._config, self._model, places.logging_dir, places.output_dir),
            total_steps=prepared.schedule.total_steps,
            rank=self._cluster.rank,
            history=self._progress.history,
            _shows_bars=bench.shows_bars,
            _step_graph=self._step.graph,
        )

    def run(self) -> dict[str, float]:
        with self._signals.catching():
            self._resume()
            try:
                self._begin()
                self._report()  # A checkpoint can be older than its step's evaluation.
                while not self._done:
                    requests = self._update()
                    if self._progress.step == 1:
                        self._broadcast()
                    if self._due.save or Request.SAVE in requests:
                        self._save()
                    self._obey(requests)
                    self._report()
                scores = self._finish()
            except BaseException as error:
                self._end(killed=isinstance(error, Terminated | Interrupted | KeyboardInterrupt))
                raise
            self._end(scores)
            self._stop_if_signalled()  # A program that called us must not miss a signal that came during the export.
            return scores

    @property
    def _done(self) -> bool:
        progress, patience = self._progress, self._config.early_stopping_patience
        out_of_patience = patience is not None and progress.evaluations_since_best >= patience
        stopped = progress.stop_requested and progress.step > 0
        return out_of_patience or stopped or progress.step >= self._prepared.schedule.total_steps

    @property
    def _due(self) -> Due:
        """What this step calls for, and has not yet had."""
        progress, step = self._progress, self._progress.step
        due = Due() if self._done else self._prepared.cadence.due_at(step)
        asked, logged = progress.evaluation_requested_at == step, progress.tags_of_this_step()
        return Due(
            log=due.log and "epoch" not in logged,
            validate=(due.validate or asked) and "val_loss" not in logged,
            evaluate=(due.evaluate or asked) and "eval_f1" not in logged,
            save=(due.save or self._wanted_step == step) and self._saved_step != step,
        )

    def _resume(self) -> None:
        """Leaves every rank with rank 0's weights, and on a resume with its optimizer and its callbacks' state too."""
        self._cluster.broadcast(self._model.weights)
        if checkpoint := self._prepared.checkpoint:
            log.info("Resuming from step %d: %s", self._progress.step, checkpoint.folder)
            self._cluster.from_first(lambda: checkpoint.restore_step(self._step.state()))
            self._cluster.broadcast([weight.variable for weight in self._step.state()])
            self._trainable.load(checkpoint.folder)
            self._callbacks.load_states(self._progress.callbacks)
        else:
            self._trainable.begin()

    def _broadcast(self) -> None:
        self._cluster.broadcast([weight.variable for weight in (*self._trainable.weights, *self._step.state())])
        self._trainable.update_model()

    def _begin(self) -> None:
        prepared, places = self._prepared, self._prepared.places
        log.info(
            "Run %s: %d questions in %d windows, %d steps of %s, %s in %s",
            *(places.run_name, prepared.train.questions, len(prepared.train.windows), prepared.schedule.total_steps),
            *(prepared.split, prepared.execution.batching, prepared.execution.precision),
        )
        if prepared.execution.compiles_each_shape and self._cluster.size > 1 and not self._done:
            batches = self._feed.batcher.one_of_each_shape()
            self._cluster.together(lambda: self._step.compile_for(batches, self._progress.step))
        self._cluster.from_first(self._run.begin)
        self._notify(lambda callback: callback.on_train_begin(self._state))

    def _update(self) -> Request:
        began = time.perf_counter()
        update, xla = self._progress.step, self._prepared.execution.compiles_each_shape
        with self._throughput.held_up_by("data_wait"):
            share = self._feed.take(update)
        graphs = {(self._trainable.phase(update), batch.ids.shape if xla else None) for batch in share.batches}
        is_new = self._throughput.meets_new_graph(graphs)
        mine = self._my_requests() | (Request.DISCOUNT if is_new else Request(0))
        requests = self._step(share, update, self._prepared.schedule.rate(update), mine)

        self._progress.step += 1
        self._held_out.model_changed()
        self._throughput.count_step(time.perf_counter() - began, share, timed=Request.DISCOUNT not in requests)
        if Request.GIVE_UP in requests:
            raise self._diverged()
        self._notify(lambda callback: callback.on_step_end(self._state))
        return requests

    def _report(self) -> None:
        """Logs, validates, evaluates and saves as due. Each can lead a callback to ask for more."""
        handled = Due(False, False, False, False)
        while (due := self._due) != handled:
            self._measure(due)
            if self._due.save:
                self._save()
            handled = due

    def _measure(self, due: Due) -> None:
        """Makes one entry in the log."""
        progress, metric = self._progress, self._config.metric_for_best_model
        scores = self._score(due)
        if due.evaluate and metric not in scores and not metric.startswith("val_"):
            raise InputError(f"--metric_for_best_model is {metric}, but an evaluation gives {', '.join(scores)}.")
        if metric in scores and progress.judge(scores[metric], minimise=metric.endswith("_loss")):
            self._wanted_step = progress.step
            if self._saved_step == progress.step:
                self._cluster.from_first(lambda: self._run.rotate(progress))
        if metric in scores and progress.evaluations_since_best == self._config.early_stopping_patience:
            log.info("Stopping early: %s has not improved since step %s", metric, progress.best_step)
        scores |= self._score(self._due)
        if tags := (self._training_tags() if self._due.log else {}) | scores:
            progress.record(tags)
            self._notify(lambda callback: callback.on_log(self._state, dict(tags)))
        if scores:
            self._notify(lambda callback: callback.on_evaluate(self._state, dict(scores)))

    def _score(self, due: Due) -> dict[str, float]:
        try:
            tags = self._held_out.validation_tags() if due.validate else {}
            if due.evaluate:
                tags = tags | self._held_out.evaluation_tags()
                self._state.answers = self._held_out.marked_answers()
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

    def _notify(self, event: Callable[[Callback], None]) -> None:
        progress, state = self._progress, self._state
        state.step = progress.step
        with self._throughput.held_up_by("logging"):
            try:
                self._callbacks.notify(event)
            except Exception as error:
                self._confer_on({f"A callback on rank {state.rank} raised {error!r}."})
                raise
            requests = self._confer_on(state._requests)
        if failures := requests - {"save", "evaluation", "stop"}:
            raise JobError(min(failures))
        state._requests.clear()
        progress.stop_requested |= "stop" in requests
        if "evaluation" in requests:
            progress.evaluation_requested_at = progress.step
        if "save" in requests:
            self._wanted_step = progress.step

    def _confer_on(self, mine: set[str]) -> set[str]:
        return set().union(*self._cluster.gather(mine)) if self._confer else mine.copy()

    def _save(self) -> None:
        progress = self._progress
        if self._saved_step == progress.step:
            return

        def save() -> None:
            progress.take_callback_states(self._callbacks.states())
            weights = with_settings(self._trainable.snapshot(self._exporter), self._prepared.record["settings"])
            self._run.save(progress, self._step.state(), weights)
            if self._await_saves:
                self._run.finish_saving()

        with self._throughput.held_up_by("saving"):
            if not self._cluster.from_first(lambda: self._evaluator.gives_finite_logits(self._prepared.train.windows)):
                raise self._diverged()
            self._cluster.from_first(save)
        self._saved_step = progress.step
        self._notify(lambda callback: callback.on_save(self._state, self._run.checkpoint_path(progress.step)))

    def _my_requests(self) -> Request:
        return self._signals.received | (self._run.requests() if self._cluster.is_first else Request(0))

    def _stop_if_signalled(self) -> None:
        """An evaluation can take longer than the notice that a spot instance gives."""
        self._obey(Request(sum(set(self._cluster.gather(self._my_requests() & ~Request.SAVE)))))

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
        progress, execution, record = self._progress, self._prepared.execution, self._prepared.record
        with self._throughput.held_up_by("saving"):
            self._cluster.from_first(lambda: self._run.rotate(progress))
            self._cluster.from_first(self._run.finish_saving)
        exported_step = self._load_best() if self._config.load_best_model_at_end else progress.step
        scores = self._held_out.scores()
        self._state.answers = self._held_out.marked_answers()
        facts = {"global_batch": progress.global_batch, "precision": execution.precision}
        training = {
            "steps": progress.step,
            "exported_step": exported_step,
            "train_loss": progress.loss_sum / max(progress.loss_terms, 1),
            "train_runtime": progress.runtime,
            **self._throughput.summary(),
            "ranks": self._cluster.size,
            "batching": execution.batching,
            **facts,
        }

        def publish() -> None:
            with self._run.publishing(facts | {"results": scores}) as folder:
                with_settings(self._exporter.snapshot(), record["settings"])(folder)
                self._trainable.write_extras(folder)
                self._held_out.write_results(folder)
                write_json(folder / "train_results.json", training)
                write_text(folder / "README.md", model_card(record, training, scores, self._prepared.bench.task))

        self._cluster.from_first(publish)
        log.info("The model and its results are in %s", self._prepared.places.output_dir)
        return scores

    def _load_best(self) -> int:
        """Returns the step whose weights the model then has."""
        best, last = self._progress.best_step, self._progress.step
        folder = None if best is None or best == last else self._cluster.from_first(lambda: self._run.best_folder(best))
        if best is None or folder is None:
            return last
        log.info("Loading the best model, from step %d", best)
        self._trainable.load(folder)
        self._held_out.model_changed()
        return best

    def _end(self, scores: dict[str, float] | None = None, *, killed: bool = False) -> None:
        """With no collective, as the other ranks may have gone."""
        self._state.status = "killed" if killed else "failed" if scores is None else "finished"
        self._state.results = dict(scores or {})
        try:
            self._callbacks.notify(lambda callback: callback.on_train_end(self._state))
        finally:
            for tracker in self._prepared.trackers.values():
                tracker.wait_until_sent()

    @cached_property
    def _exporter(self) -> Exporter:
        return Exporter(self._model, self._prepared.bench.tokenizer)
