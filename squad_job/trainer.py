"""The whole job, top to bottom, in `Trainer._run`. The command line and `run_squad_and_get_results` both come here."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.roles import require_one_model, saved_settings
from squad_job.data.order import BatchSplit
from squad_job.data.question_sets import DataPreparation
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import Selection, select_examples, select_to_answer
from squad_job.errors import InputError
from squad_job.evaluation.results import log_baselines, write_sets
from squad_job.inference.answerer import Answerer
from squad_job.inference.caveats import finish_with_caveats
from squad_job.inference.evaluator import Evaluator, shows_bars
from squad_job.inference.fitness import tokenizer_mismatch, weights_unfit
from squad_job.inference.one_model import OneModel
from squad_job.methods.base import Trainable
from squad_job.methods.choosing import load_methods
from squad_job.model.export import Exporter
from squad_job.model.loading import as_stock_model, load_saved_weights, load_weights, reload_weights
from squad_job.model.source import Source, open_source
from squad_job.model.stock.models import as_model
from squad_job.model.weights import Model, copies_of
from squad_job.runs.checkpoints.folder import CheckpointFolder
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runs.checkpoints.saver import Saver
from squad_job.runs.checkpoints.synced import checkpoints_of
from squad_job.runs.comparing import ResumeRules, upgrades_since_1_0
from squad_job.runs.identity import describe_run, is_from_1_0
from squad_job.runs.lock import RunLock
from squad_job.runs.model_card import CARD, model_card
from squad_job.runs.naming import find_paths
from squad_job.runs.outputs import begin_run, publish_model, publishing_run, require_usable_folders
from squad_job.runs.overrides import UserOverrides
from squad_job.runs.paths import RunPaths
from squad_job.runs.resuming import find_start, log_finished_run, revision_to_keep
from squad_job.runtime import devices
from squad_job.runtime.cluster import watched
from squad_job.runtime.files import write_json, write_text
from squad_job.search.study import SearchPlan, run_search
from squad_job.tasks.choosing import resolve_settings, task_for, with_model_defaults
from squad_job.tracking.base import Callback, RunState
from squad_job.tracking.choosing import load_trackers
from squad_job.training.cadence import Cadence
from squad_job.training.callbacks import Callbacks, Notifier
from squad_job.training.finishing import final_facts, training_results
from squad_job.training.loader import Loader
from squad_job.training.loop import Loop
from squad_job.training.optimizer import rate_of
from squad_job.training.planning import choose_how_to_run, plan_learning, require_best_metric, start_compiling
from squad_job.training.schedule import Schedule
from squad_job.training.step import TrainStep

log = logging.getLogger(__name__)


class Trainer:
    """Under a launcher, every rank makes the same Trainer and calls the same methods, and gets the same results.

    - `model`, `tokenizer`: as `load_model` returns them. The model is trained in place.
    - `train_examples`, `eval_examples`: anything that `read_examples` takes, in place of the config's files.
      `eval_examples` may be a dict of named sets.
    - `optimizer`: a Keras optimizer, which is copied. Its learning rate takes the place of the config's.
    - `schedule(update)`: the learning rate of each update, counted from 0.
    - `compute_loss(start_logits, end_logits, start_positions, end_positions)`: one loss for each window.
    - `compute_metrics(examples, answers)`: a dict of more scores.
    """

    def __init__(
        self,
        config: Config | None = None,
        *,
        model: Any = None,
        tokenizer: Any = None,
        train_examples: Any = None,
        eval_examples: Any = None,
        optimizer: Any = None,
        schedule: Callable[[int], Any] | None = None,
        compute_loss: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        config = Config() if config is None else config
        if not isinstance(config, Config):
            raise InputError(
                f"A Trainer's first argument is a Config, not a {type(config).__name__}. Pass model=MODEL."
            )
        self._cluster = devices.start()
        self._cluster.on_every_rank(partial(require_one_model, config))
        if config.full_determinism:
            devices.make_deterministic(config.seed)
        if model is not None and config.model_name_or_path == Config.model_name_or_path:
            config = replace(config, model_name_or_path=getattr(model, "name_or_path", "") or type(model).__name__)
        if optimizer is not None:
            rate = rate_of(optimizer)
            config = config if callable(rate) else replace(config, learning_rate=rate)
            schedule = schedule or (rate if callable(rate) else None)
        self.config = config
        self._given_model, self._given_tokenizer = model, tokenizer
        train, held_out = _kept(train_examples), _kept(eval_examples)
        self._overrides = UserOverrides(
            train, held_out, optimizer, schedule, compute_loss, compute_metrics, tuple(callbacks)
        )
        self._source: Source | None = None
        self._model: Model | None = None
        self._starting_tensors: dict[str, Any] | None = None
        self._trained_with: Config | None = None  # the resolved settings, once the model has been trained

    @property
    def model(self) -> Any:
        """The transformers TensorFlow model, as trained so far."""
        self._model = as_stock_model(self._load_model())
        return self._model.for_caller

    @property
    def tokenizer(self) -> Any:
        return self._open_source().tokenizer

    def train(self) -> dict[str, float]:
        """Starts, resumes or recalls the run, and returns the content of `eval_results.json`."""
        return self._train(ResumeRules())

    def _train(
        self, rules: ResumeRules, *, reporter: Callback | None = None, ends_the_process: bool = False
    ) -> dict[str, float]:
        """For the package's own callers. A search's trial has a `reporter`."""
        try:
            with watched(self.config.stall_timeout), ExitStack() as cleanup:
                self._go_back_to_the_start()
                return self._run(rules, reporter, ends_the_process, cleanup)
        finally:
            if not ends_the_process:
                gc.collect()  # Graphs hold cycles, and little of their memory is Python's to count.

    def _run(
        self, rules: ResumeRules, reporter: Callback | None, ends_the_process: bool, cleanup: ExitStack
    ) -> dict[str, float]:
        """Each stage gives the values that the later ones take. The cheap ones come first, so mistakes show early."""
        asked, overrides, cluster = self.config, self._overrides, self._cluster
        on_every_rank, on_rank_zero = cluster.on_every_rank, cluster.on_rank_zero
        on_every_rank(lambda: Cadence.of(asked))
        trackers = on_every_rank(lambda: load_trackers(asked.report_to, asked.profile_steps), here=cluster.is_rank_zero)
        callbacks = on_every_rank(lambda: Callbacks(trackers or {}, [*overrides.callbacks, *filter(None, [reporter])]))

        # The source: the model's config and tokenizer. With the flags, they name the run's folders.
        paths, checkpoints = self._find_run()
        source = self._open_source()
        kind = task_for(asked, source)

        # The data. Rank 0 reads it, and tokenizes it in the background.
        on_rank_zero(kind.require_scorers)
        questions = cleanup.enter_context(closing(DataPreparation(partial(self._select, kind.labels), cluster)))
        summary = questions.without_windows
        settings = resolve_settings(asked, source, summary.has_unanswerable, training=True)
        task = on_every_rank(lambda: kind(source, settings, overrides.compute_loss, overrides.compute_metrics))
        on_rank_zero(lambda: require_best_metric(settings.metric_for_best_model, task, summary.held_out[0].examples))
        methods = load_methods(settings, task, cluster)
        questions.start_tokenizing(task.windowing, settings)

        # The model and the run, which is known by its starting weights. It is new, resumed or finished.
        lock = RunLock(paths, checkpoints)
        cleanup.callback(lock.release)
        on_rank_zero(lock.claim)
        if mismatch := tokenizer_mismatch(source, cluster):
            log.warning("%s", mismatch)
        model = self._load_model()
        contents = {name: each for method in methods for name, each in method.contents.items()}
        record = on_rank_zero(lambda: describe_run(settings, overrides, paths, source, model, summary, contents))
        rules = replace(rules, upgrades=upgrades_since_1_0(asked, source.trained_with, summary))
        start = on_rank_zero(lambda: find_start(record, rules, paths, checkpoints, settings))
        if start.finished:
            global_batch = BatchSplit.of(settings, cluster.size).global_batch
            log_finished_run(start.finished, paths.output_dir, global_batch, settings.precision)
            self._note_trained(model, settings)
            load_saved_weights(model, paths.output_dir, cluster)
            return start.finished["results"]
        if not (start.checkpoint or reporter):  # A search has checked them, and must not lose trials to their outage.
            on_rank_zero(callbacks.require_reachable)

        # The step. Rank 0 chooses how it runs, as ranks on unlike devices would choose unlike precisions.
        split, execution, running = on_rank_zero(
            lambda: choose_how_to_run(settings, task, cluster.size, start.checkpoint)
        )
        record |= {"settings": saved_settings(running), "resumed_from": start.resumed_from}
        progress = start.checkpoint.progress if start.checkpoint else Progress(split.global_batch, execution.precision)
        plan = plan_learning(task, Trainable(model, cluster), execution, split, questions, settings)
        for method in methods:
            plan = method.applied_to(plan, model)
        step = TrainStep(plan, settings, execution, split, cluster, overrides.optimizer)
        evaluator = Evaluator.of(task, model, execution, cluster, settings)
        start_compiling(step, progress.step, evaluator, plan.batcher.windows, cluster, cleanup)

        # All the windows, and with them the run's length.
        data = finish_with_caveats(questions, task)
        train = data.train
        assert train
        schedule = on_every_rank(
            lambda: Schedule.of(
                settings, window_count=len(train.windows), global_batch=split.global_batch, own=overrides.schedule
            )
        )
        if start.checkpoint and is_from_1_0(start.checkpoint.record):
            for change in task.changes_since_1_0(train.windows):
                log.warning("Release 1.0.0 began this run, which goes on with other labels: %s", change)
        on_every_rank(lambda: step.wait_until_compiled(progress.step))
        batcher = plan.batcher.over(train.windows)
        for method in methods:
            batcher = method.with_data(batcher, train, schedule.total_steps * split.global_batch)

        # The loop.
        loader = Loader(batcher, split, seed=settings.seed, rank=cluster.rank)
        answerer, exporter = Answerer(task, evaluator, data.held_out, cluster), Exporter(model, source.tokenizer)
        saver = cleanup.enter_context(closing(Saver(checkpoints, lock, record, settings)))
        self._note_trained(model, settings)
        state = RunState(
            *(paths.run_name, running, model.for_caller, paths.logging_dir, paths.output_dir, schedule.total_steps),
            rank=cluster.rank,
            history=progress.history,
            _shows_bars=shows_bars(settings),
            _step_graph=step.graph,
        )
        notifier = Notifier(callbacks, state, lock, cluster)
        loop = Loop(step, loader, schedule, progress, answerer, exporter, saver, notifier, cluster, settings)
        with loop.supervising(ends_the_process=ends_the_process):
            loop.resume(start.checkpoint)
            log.info(
                "Run %s: %d questions make %d windows. It takes %d steps, each on %s, with --batching %s in %s",
                *(paths.run_name, train.questions, len(train.windows), schedule.total_steps),
                *(split, execution.batching, execution.precision),
            )
            on_rank_zero(lambda: begin_run(paths, checkpoints, lock, restart=settings.restart))
            loop.run()

            # The outputs.
            training = training_results(progress, loop.settle_on_model(), loop.throughput, split, execution.batching)
            final, results = record | final_facts(answerer, task, data, progress), answerer.results()

            def publish() -> None:
                with publishing_run(paths, lock, final, settings) as folder:
                    exporter.snapshot()(folder)
                    plan.trainable.write_extras(folder)
                    write_sets(results, folder)
                    write_json(folder / "train_results.json", training)
                    write_text(folder / CARD, model_card(final, training, task))

            on_rank_zero(publish)
        return final["results"]

    def evaluate(self, examples: Any = None) -> dict[str, float]:
        """Scores the model as it is now, by default on the validation data. It writes no results."""
        with watched(self.config.stall_timeout):
            answered = self._as_it_stands().answer(partial(self._select, training=False, eval_examples=examples))
            scores = self._cluster.on_rank_zero(lambda: answered.scores)
            log_baselines(answered.results)
            return scores

    def predict(self, examples: Any) -> list[dict[str, Any]]:
        """For each question: `id`, `answer`, `score`, and `start` and `end` in characters."""
        with watched(self.config.stall_timeout):
            answered = self._as_it_stands().answer(lambda _: select_to_answer(self.config, examples), cached=False)
            return self._cluster.on_rank_zero(lambda: answered.results[""].summaries())

    def save_model(self, path: str | PathLike[str]) -> None:
        """Writes the model as it is now, as a folder that PyTorch's transformers and `--model` load."""
        model, source = self._load_model(), self._open_source()

        def save() -> None:
            settings = self._trained_with or resolve_settings(self.config, source, has_unanswerable=False)
            record = {"settings": saved_settings(settings), "has_random_head": model.has_random_head}
            publish_model(Path(path), record, Exporter(model, source.tokenizer).snapshot())

        self._cluster.on_rank_zero(save)

    def hyperparameter_search(
        self,
        space: dict[str, Any] | None = None,
        *,
        n_trials: int = 10,
        metric: str | None = None,
        direction: str | None = None,
        backend: str = "optuna",
        trial_scheduler: str = "asha",
        ranks_per_trial: int | None = None,
    ) -> dict[str, Any]:
        """As the search command. Returns `best_config`, `best_value`, `best_trial`, `trials` and `output_dir`."""
        plan = SearchPlan(space, n_trials, metric, direction, backend, trial_scheduler, ranks_per_trial)
        is_given = self._given_model is not None or self._given_tokenizer is not None
        may_differ_from_files = is_given or self._starting_tensors or (self._model and not self._trained_with)
        return run_search(
            self.config, plan, self._overrides, self._save_starting_model if may_differ_from_files else None
        )

    def _open_source(self, revision: str | None = None) -> Source:
        if self._source is None or revision:
            given = self._given_model
            self._model = None if given is None else self._cluster.on_every_rank(lambda: as_model(given))
            self._source = open_source(self.config, self._cluster, self._model, self._given_tokenizer, revision)
        return self._source

    def _load_model(self) -> Model:
        source = self._open_source()
        if self._model is None:  # A caller's own code may reach for the transformers model while it trains.
            stock = self._overrides.has_code or self.config.batching == "padded"
            self._model = load_weights(source, self._cluster, seed=self.config.seed, stock=stock)
        return self._model

    def _find_run(self) -> tuple[RunPaths, CheckpointFolder]:
        """If the Hub's model has changed since that run began, the source goes back to the run's own revision."""
        asked, source, cluster = self.config, self._open_source(), self._cluster
        naming = cluster.on_every_rank(lambda: with_model_defaults(asked, source))
        given = None if source.files else self._model
        paths = cluster.on_rank_zero(
            lambda: find_paths(naming, source.config.model_type, cluster.size, self._overrides, given)
        )
        checkpoints = checkpoints_of(paths)
        cluster.on_rank_zero(lambda: require_usable_folders(paths, checkpoints, asked))
        may_have_moved = source.revision and not (asked.restart or asked.model_revision)
        if may_have_moved and (revision := cluster.on_rank_zero(lambda: revision_to_keep(source, paths, checkpoints))):
            log.info("%s has changed on the Hub. This run keeps its revision %s", source.name, revision)
            self._open_source(revision)
        return paths, checkpoints

    def _select(self, labels: Labels, *, training: bool = True, eval_examples: Any = None) -> Selection:
        held_out = self._overrides.eval_examples if eval_examples is None else eval_examples
        train, has_teacher = self._overrides.train_examples, bool(self.config.teacher)
        return select_examples(
            self.config, train, held_out, training=training, labels=labels, keep_unlabelled=has_teacher
        )

    def _as_it_stands(self) -> OneModel:
        """Scoring a model before it trains is a common way to get a baseline, so an unfit one is not refused."""
        model, source, cluster = self._load_model(), self._open_source(), self._cluster
        if not self._trained_with and (
            reason := tokenizer_mismatch(source, cluster) or weights_unfit(source, model, cluster)
        ):
            log.warning("%s", reason)
        return OneModel(self._trained_with or self.config, source, cluster, model, self._overrides.compute_metrics)

    def _note_trained(self, model: Model, settings: Config) -> None:
        self._trained_with = settings
        model.mark_head(is_random=False)

    def _go_back_to_the_start(self) -> None:
        """A run is known by its starting weights, so calling `train` again needs them in order to resume."""
        files = self._open_source().files
        if not self._trained_with:  # A model that the caller has had may differ from its files.
            self._starting_tensors = copies_of(self._model.weights) if self._model else None
        elif self._starting_tensors:
            self._load_model().assign(self._starting_tensors)
        elif files:
            reload_weights(self._load_model(), files, seed=self.config.seed)

    def _save_starting_model(self, path: Path) -> None:
        current = copies_of(self._load_model().weights)
        try:
            self._go_back_to_the_start()
            self.save_model(path)
        finally:
            self._load_model().assign(current)


def _kept(examples: Any) -> Any:
    """A stream can be read only once."""
    if isinstance(examples, dict):
        return {name: _kept(each) for name, each in examples.items()}
    return list(examples) if isinstance(examples, Iterator) else examples
