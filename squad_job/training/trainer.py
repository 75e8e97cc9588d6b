"""The training loop."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from squad_job import runtime, watchdog
from squad_job.cluster import launched_as
from squad_job.config import Config
from squad_job.errors import NotFinite
from squad_job.files import write_json, write_text
from squad_job.model.export import WEIGHTS, Exporter
from squad_job.model.tensor_files import read_tensors
from squad_job.model.weights import assign_tensors
from squad_job.training.callbacks import Callback, Callbacks, RunStart, load_trackers
from squad_job.training.feed import Feed
from squad_job.training.held_out import HeldOut
from squad_job.training.model_card import model_card
from squad_job.training.outputs import RUN_CONFIG
from squad_job.training.plan import Due
from squad_job.training.preparation import Finished, Prepared, prepare_run
from squad_job.training.signals import Request, StopSignals
from squad_job.training.step import TrainStep
from squad_job.training.throughput import Throughput
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)


def train(
    config: Config, model: Any = None, tokenizer: Any = None, *, exact_match_only: bool = False
) -> dict[str, float]:
    """Starts, resumes or recalls the run, and returns its scores on every rank. A given model is trained in place."""
    with watchdog.watching(config.stall_timeout, *launched_as()), ExitStack() as cleanup:
        prepared = prepare_run(
            config, lambda config: Workbench(config, model, tokenizer), cleanup, exact_match_only=exact_match_only
        )
        if isinstance(prepared, Finished):
            log.info("This run has finished: see %s. To train again, pass --restart", prepared.output_dir)
            if model is not None:
                _load_everywhere(model, prepared.output_dir)
            return prepared.results
        return Trainer(prepared).train()


class Trainer:
    """Every rank runs the same calls in the same order. What only rank 0 does goes through `from_first`."""

    def __init__(self, prepared: Prepared) -> None:
        bench = prepared.bench
        self._prepared, self._run, self._progress = prepared, prepared.run, prepared.progress
        self._config, self._cluster, self._model = bench.config, bench.cluster, bench.load_model()
        self._step = TrainStep(self._model, self._config, prepared.execution, prepared.split, self._cluster)
        batcher = prepared.execution.batcher(prepared.train.windows, prepared.split.batch_size)
        self._feed = Feed(batcher, prepared.split, seed=self._config.seed, rank=self._cluster.rank)
        self._evaluator = bench.evaluator(prepared.execution)
        self._held_out = HeldOut(bench, self._evaluator, prepared.held_out, self._stop_if_asked)
        self._throughput = Throughput(self._progress)
        self._signals = StopSignals()
        self._saved_step = self._progress.step
        self._callbacks = Callbacks(load_trackers(self._config) if self._cluster.is_first else [])

    def train(self) -> dict[str, float]:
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
            finally:
                self._notify(lambda callback: callback.on_train_end())
            scores = self._finish()
            self._stop_if_asked()  # A program that called us must not miss a signal that came during the export.
            return scores

    @property
    def _done(self) -> bool:
        patience = self._config.early_stopping_patience
        out_of_patience = patience is not None and self._progress.evaluations_since_best >= patience
        return out_of_patience or self._progress.step >= self._prepared.schedule.total_steps

    @property
    def _due(self) -> Due:
        return Due() if self._done else self._prepared.cadence.due_at(self._progress.step)

    def _resume(self) -> None:
        """Leaves every rank with rank 0's weights, and on a resume with its optimizer too."""
        if checkpoint := self._prepared.checkpoint:
            log.info("Resuming from step %d: %s", self._progress.step, checkpoint.folder)
            self._cluster.from_first(lambda: checkpoint.restore_step(self._step.state()))
            self._cluster.from_first(lambda: _load(self._model, checkpoint.folder))
            self._broadcast()
        else:
            self._cluster.broadcast(self._model.weights)

    def _broadcast(self) -> None:
        self._cluster.broadcast([*self._model.weights, *(weight.variable for weight in self._step.state())])

    def _begin(self) -> None:
        prepared, places = self._prepared, self._prepared.places
        log.info(
            "Run %s: %d questions in %d windows, %d steps of %s, %s in %s",
            *(places.run_name, prepared.train.questions, len(prepared.train.windows), prepared.schedule.total_steps),
            *(prepared.split, prepared.execution.batching, prepared.execution.precision),
        )
        self._cluster.from_first(self._run.begin)
        start = RunStart(
            places.run_name,
            places.logging_dir,
            prepared.record["settings"],
            self._progress.step,
            prepared.schedule.total_steps,
            tuple(self._progress.history),
            prepared.bench.shows_bars,
        )
        self._notify(lambda callback: callback.on_train_begin(start))

    def _update(self) -> Request:
        began = time.perf_counter()
        update, xla = self._progress.step, self._prepared.execution.compiles_each_shape
        with self._throughput.held_up_by("data_wait"):
            share = self._feed.take(update)
        is_new = self._throughput.meets_new_graph({batch.ids.shape if xla else None for batch in share.batches})
        mine = self._my_requests() | (Request.DISCOUNT if is_new else Request(0))
        requests = self._step(share.passes, update, self._prepared.schedule.rate(update), mine)

        self._progress.step += 1
        self._held_out.model_changed()
        self._throughput.count_step(time.perf_counter() - began, share, timed=Request.DISCOUNT not in requests)
        self._notify(lambda callback: callback.on_step_end(self._progress.step))
        if Request.GIVE_UP in requests:
            raise self._diverged()
        return requests

    def _report(self) -> None:
        """Logs, validates and evaluates as due, in one entry for the step."""
        progress, metric = self._progress, self._config.metric_for_best_model
        if progress.reported_step == progress.step:
            return
        scores = self._score(self._due)
        is_best = metric in scores and progress.judge(scores[metric], minimise=metric.endswith("_loss"))
        if self._done and progress.step < self._prepared.schedule.total_steps:
            log.info("Stopping early: %s has not improved since step %s", metric, progress.best_step)
        tags = (self._training_tags() if self._due.log else {}) | self._score(self._due)
        progress.reported_step = progress.step
        if tags:
            entry = progress.record(tags)
            self._notify(lambda callback: callback.on_log(entry))
        if is_best or self._done:
            self._save()
            self._cluster.from_first(lambda: self._run.rotate(progress))

    def _score(self, due: Due) -> dict[str, float]:
        try:
            validation = self._held_out.validation_tags() if due.validate else {}
            return validation | (self._held_out.evaluation_tags() if due.evaluate else {})
        except NotFinite:
            raise self._diverged() from None

    def _training_tags(self) -> dict[str, float]:
        progress = self._progress
        with self._throughput.held_up_by("logging"):
            tags, windows = self._step.take_metrics()
        progress.loss_sum += tags.get("train_loss", 0) * windows
        progress.loss_windows += windows
        return {
            "epoch": progress.step * progress.global_batch / len(self._prepared.train.windows),
            "learning_rate": self._prepared.schedule.rate(progress.step - 1),
            **tags,
            **self._throughput.take_tags(),
        }

    def _notify(self, event: Callable[[Callback], None]) -> None:
        with self._throughput.held_up_by("logging"):
            self._callbacks.notify(event)

    def _save(self) -> None:
        if self._saved_step == self._progress.step:
            return
        with self._throughput.held_up_by("saving"):
            if not self._cluster.from_first(lambda: self._evaluator.gives_finite_logits(self._prepared.train.windows)):
                raise self._diverged()
            self._cluster.from_first(lambda: self._run.save(self._progress, self._step.state(), self._model_files()))
        self._saved_step = self._progress.step

    def _my_requests(self) -> Request:
        return self._signals.received | (self._run.requests() if self._cluster.is_first else Request(0))

    def _stop_if_asked(self) -> None:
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
        progress, execution = self._progress, self._prepared.execution
        with self._throughput.held_up_by("saving"):
            self._cluster.from_first(self._run.finish_saving)
        exported_step = self._load_best() if self._config.load_best_model_at_end else progress.step
        scores = self._held_out.scores()
        training = {
            "steps": progress.step,
            "exported_step": exported_step,
            "train_loss": progress.loss_sum / max(progress.loss_windows, 1),
            "train_runtime": progress.runtime,
            **self._throughput.summary(),
            "ranks": self._cluster.size,
            "global_batch": progress.global_batch,
            "batching": execution.batching,
            "precision": execution.precision,
        }

        def publish() -> None:
            facts = {"results": scores, "global_batch": progress.global_batch, "precision": execution.precision}
            with self._run.publishing(facts) as folder:
                self._model_files()(folder)
                self._held_out.write_results(folder)
                write_json(folder / "train_results.json", training)
                write_text(folder / "README.md", model_card(self._prepared.record, training, scores))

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
        _load_everywhere(self._model, folder)
        self._held_out.model_changed()
        return best

    def _model_files(self) -> Callable[[Path], None]:
        write_model = self._exporter.snapshot()

        def write(folder: Path) -> None:
            write_model(folder)
            write_json(folder / RUN_CONFIG, self._prepared.record["settings"])

        return write

    @cached_property
    def _exporter(self) -> Exporter:
        return Exporter(self._model, self._prepared.bench.tokenizer)


def _load(model: Any, folder: Path) -> None:
    assign_tensors(model, read_tensors([folder / WEIGHTS]), source=str(folder), seed=0)


def _load_everywhere(model: Any, folder: Path) -> None:
    cluster = runtime.start()
    cluster.from_first(lambda: _load(model, folder))
    cluster.broadcast(model.weights)
