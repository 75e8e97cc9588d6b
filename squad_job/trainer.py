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
from squad_job.config.groups import require_known_metric
from squad_job.config.roles import require_one_model, saved_settings
from squad_job.data.order import BatchSplit, Stream
from squad_job.data.overlap import trained_contexts, unpacked
from squad_job.data.question_sets import DataPreparation, QuestionSets
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import Selection, select_examples
from squad_job.errors import InputError
from squad_job.evaluation.confidence.calibration import Calibration
from squad_job.evaluation.results import Results, fit_calibration, log_baselines, write_sets
from squad_job.inference.answerer import Answerer
from squad_job.inference.calibrations import calibration_at, own_calibration, with_span_threshold
from squad_job.inference.caveats import finish_with_caveats
from squad_job.inference.evaluator import Evaluator
from squad_job.inference.fitness import tokenizer_mismatch, weights_unfit
from squad_job.inference.lineage import Lineage, contexts_of_given_model, with_limits_of_given_model
from squad_job.inference.one_model import OneModel
from squad_job.inference.predictor import Predictor
from squad_job.inference.runner import shows_bars
from squad_job.methods.base import Method, Trainable
from squad_job.methods.choosing import load_methods
from squad_job.model.export import Exporter
from squad_job.model.files.multi_span_mark import mark_multi_span
from squad_job.model.files.record import CALIBRATION, CARD
from squad_job.model.kernels.execution import Execution
from squad_job.model.loading import (
    as_stock_model,
    load_saved_weights,
    load_weights,
    number_positions_as_1_1,
    reload_weights,
)
from squad_job.model.memory import require_room
from squad_job.model.source import Source, open_source
from squad_job.model.stock.models import as_model
from squad_job.model.weights import Model, copies_of
from squad_job.runs import migrate
from squad_job.runs.card.writing import model_card
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runs.checkpoints.saver import Saver
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.comparing import ResumeRules, require_same_job
from squad_job.runs.identity import describe_run
from squad_job.runs.naming import find_paths, stored_record
from squad_job.runs.outputs import begin_run, own_record, publish_model, publishing_run, require_usable_folders
from squad_job.runs.overrides import UserOverrides
from squad_job.runs.resuming import Start, find_start, log_finished_run, revision_to_keep
from squad_job.runs.run import Run
from squad_job.runs.scores.origins import origins_in_training
from squad_job.runtime import devices
from squad_job.runtime.cluster import watched
from squad_job.runtime.files import write_json, write_text
from squad_job.search.study import SearchPlan, run_search
from squad_job.tasks.base import Batches, Task
from squad_job.tasks.choosing import head_mismatch, resolve_settings, task_for, with_model_defaults
from squad_job.tasks.limits import raised_limits, with_needed_window
from squad_job.tracking.base import Callback, RunState
from squad_job.tracking.choosing import load_trackers
from squad_job.training.cadence import Cadence, with_cadence
from squad_job.training.callbacks import Callbacks, Notifier
from squad_job.training.finishing import final_facts, training_results
from squad_job.training.loader import Loader
from squad_job.training.loop import Loop
from squad_job.training.optimizer import rate_of
from squad_job.training.planning import choose_how_to_run, log_plan, plan_learning, require_best_metric, start_compiling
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
        self.config = with_limits_of_given_model(config, model)
        self._given_model, self._given_tokenizer = model, tokenizer
        train, held_out = _as_reusable(train_examples), _as_reusable(eval_examples)
        self._overrides = UserOverrides(
            train, held_out, optimizer, schedule, compute_loss, compute_metrics, tuple(callbacks)
        )
        self._source: Source | None = None
        self._model: Model | None = None
        self._starting_tensors: dict[str, Any] | None = None
        self._trained_with: Config | None = None  # the resolved settings, once the model has been trained
        self._calibration: Calibration | None = None  # that the last run fitted
        self._lineage: Lineage | None = None  # of the model, once it has been trained
        self._given_trained_on = contexts_of_given_model(model)
        self._answering: tuple[Any, OneModel] | None = None  # with what it was made for

    @property
    def model(self) -> Any:
        """The transformers TensorFlow model, as trained so far."""
        self._model = as_stock_model(self._load_model())
        self._current_lineage().attach_to(self._model.for_caller)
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
        rules = replace(rules, accepts_other_data=reporter is not None)  # The search has checked its trials' data.
        try:
            with watched(self.config.stall_timeout), self._cluster.running(), ExitStack() as cleanup:
                self._restore_starting_weights()
                return self._run(rules, reporter, ends_the_process, cleanup)
        finally:
            if not ends_the_process:
                gc.collect()  # Graphs hold cycles, and Python's collector does not see how much memory they keep.

    def _run(
        self,
        rules: ResumeRules,
        reporter: Callback | None,
        ends_the_process: bool,
        cleanup: ExitStack,
        *,
        is_new: bool = False,
    ) -> dict[str, float]:
        """The whole job. Each stage gives values that later ones take. Cheap ones come first, to fail early."""
        cluster = self._cluster
        callbacks = self._make_callbacks(reporter)
        source, run, code, earlier = self._open_source_and_find_run()
        defaults = migrate.defaults_version_of(earlier) if earlier and not is_new else rules.defaults_version
        lineage = self._starting_lineage()
        settings, task, questions = self._read_questions(source, lineage, defaults, cleanup)
        methods = load_methods(settings, task, cluster)
        cluster.on_every_rank(lambda: require_room(source.config, settings, cluster.local_size, training=True))
        if defaults == migrate.OLD_DEFAULTS:
            questions.start_tokenizing(task.old_windowing, settings)
        else:
            questions.start_tokenizing(task.windowing, settings, task.training_windowing)

        cleanup.callback(run.lock.release)
        run.lock.job = cluster.agreed("lock", run.lock.claim)
        model = self._load_model()
        if defaults == migrate.OLD_DEFAULTS:
            number_positions_as_1_1(model)
        record, start = self._find_start(run, rules, settings, source, model, code, questions.without_windows, methods)
        if start.finished:
            return cluster.together(partial(self._recall, run, start.finished, settings, model, task))
        if not start.checkpoint and defaults != rules.defaults_version:  # It only replaces an earlier release's run.
            cleanup.close()
            return self._run(rules, reporter, ends_the_process, cleanup, is_new=True)
        if not (start.checkpoint or reporter):  # A search checks the trackers' servers once, before its trials.
            cluster.agreed("trackers", callbacks.require_reachable)

        # Rank 0 chooses, as ranks on unlike devices would choose unlike precisions.
        as_run, execution, progress = cluster.agreed(
            "how to run", lambda: choose_how_to_run(settings, task, cluster.whole_size, start.checkpoint)
        )

        def split() -> BatchSplit:
            return BatchSplit.of(settings, cluster.whole_size).keeping(progress.global_batch)

        step = self._build_step(as_run, execution, split(), task, model, questions, methods)
        evaluator = Evaluator.of(task, model, execution, cluster, settings)
        start_compiling(step, progress.step, evaluator, cluster, cleanup)

        data = finish_with_caveats(questions, task, lineage.trained_on)
        lineage = replace(lineage, trained_on=frozenset(unpacked(cluster.on_rank_zero(lambda: data.trained_contexts))))
        schedule, stream, batcher = self._plan_steps(settings, task, step, data, methods, start.checkpoint)
        if defaults == migrate.OLD_DEFAULTS:
            as_run = migrate.with_old_cadence(as_run, schedule.total_steps)
        as_run = with_cadence(as_run, schedule.total_steps)
        record |= {"settings": saved_settings(as_run), "resumed_from": start.resumed_from}
        record |= {"defaults_version": defaults} | lineage.to_record()
        earlier_calibration = cluster.agreed("calibration", lambda: _calibration_to_keep(run, start, task))
        answerer = Answerer(task, evaluator, data.held_out, cluster, earlier_calibration)
        exporter = Exporter(model, source.tokenizer)
        saver = Saver(run, record, settings, cluster.on_rank_zero(run.checkpoints.steps))
        cleanup.callback(saver.close)
        notifier = Notifier(callbacks, self._state_of(run, as_run, schedule, progress, step), run.lock, cluster)
        loop = Loop(step, schedule, progress, answerer, exporter, saver, notifier, cluster, as_run)
        self._note_trained(model, settings, lineage)

        def train_and_publish() -> dict[str, float]:
            """An elastic job comes back here after each change of ranks."""
            cluster.on_every_rank(lambda: step.resplit(split(), progress.step, schedule.total_steps))
            if not loop.relay.catch_up():
                loop.resume(start.checkpoint)
                log_plan(run.paths.run_name, data, stream, schedule, step)
                cluster.on_rank_zero(lambda: begin_run(run, restart=settings.restart))
            sized = batcher.resized(step.split.batch_size, step.sample_batcher.grids)
            loop.run(Loader(sized, step.split, stream, rank=cluster.rank, threads=execution.batches_ahead))
            training = training_results(progress, loop.settle_on_model(), loop.throughput, step)
            final = record | final_facts(answerer, task, data, progress)
            publish = partial(self._publish, run, final, training, answerer.results(), task, step.trainable, exporter)
            self._calibration = cluster.on_rank_zero(publish)
            loop.note_results(final["results"])
            return final["results"]

        with loop.supervising(ends_the_process=ends_the_process):
            return cluster.together(train_and_publish, loop.wait_for_ranks)

    def _make_callbacks(self, reporter: Callback | None) -> Callbacks:
        asked, cluster = self.config, self._cluster
        cluster.on_every_rank(lambda: Cadence.of(asked))  # It refuses early stopping with no evaluations.
        load = partial(load_trackers, asked.report_to, asked.profile_steps)
        trackers = cluster.on_every_rank(load, here=cluster.is_rank_zero) or {}
        return cluster.on_every_rank(
            lambda: Callbacks(trackers, [*self._overrides.callbacks, *filter(None, [reporter])])
        )

    def _open_source_and_find_run(self) -> tuple[Source, Run, CodeIdentity, dict[str, Any]]:
        """Also identifies the caller's code, and returns the record that the run would go on from, if there is one.

        If the Hub's model has changed since that run began, the source is the run's own revision.
        """
        asked, source, cluster = self.config, self._open_source(), self._cluster
        given = None if source.files else self._load_model()
        named_after = cluster.on_every_rank(lambda: with_model_defaults(asked, source))
        code = CodeIdentity.of(self._overrides, named_after)
        find = partial(find_paths, named_after, source.config.model_type, cluster.whole_size, code, given)
        run = Run.at(cluster.agreed("paths", find))
        cluster.on_rank_zero(lambda: require_usable_folders(run, asked))
        earlier = cluster.agreed("earlier", lambda: stored_record(run.paths, asked.resume_from_checkpoint))
        may_have_moved = source.revision and not (asked.restart or asked.model_revision)
        if may_have_moved and (revision := cluster.on_rank_zero(lambda: revision_to_keep(source, run))):
            log.info("%s has changed on the Hub. This run keeps its revision %s", source.name, revision)
            source = self._open_source(revision)
        return source, run, code.as_recorded(earlier), {} if asked.restart else earlier

    def _starting_lineage(self) -> Lineage:
        return Lineage.of(self.config, self._open_source(), self._given_trained_on)

    def _current_lineage(self) -> Lineage:
        return self._lineage or self._starting_lineage()

    def _read_questions(
        self, source: Source, lineage: Lineage, defaults: int, cleanup: ExitStack
    ) -> tuple[Config, Task, DataPreparation]:
        """Reads the questions and resolves the settings, as the data decides "no answer" and the answers' limits."""
        cluster, overrides, metric = self._cluster, self._overrides, self.config.metric_for_best_model
        if cluster.is_elastic and self.config.overwrite_cache:
            cluster.refuse(
                "In an elastic job, each new rank would replace the windows that the others are reading. Give "
                "--overwrite_cache to the prepare command instead."
            )
        asked = self.config
        if defaults == migrate.OLD_DEFAULTS:
            asked, lineage = migrate.with_old_defaults(asked, source), Lineage(frozenset(), [])
        task_class = cluster.on_every_rank(lambda: task_for(asked, source))
        cluster.on_rank_zero(task_class.require_scorers)
        if not overrides.compute_metrics:
            cluster.on_every_rank(lambda: require_known_metric(metric, "--metric_for_best_model", task_class.tags))
        select = partial(self._select, task_class.labels, lineage)
        questions = cleanup.enter_context(closing(DataPreparation(select, cluster)))
        sets = questions.without_windows
        settings = resolve_settings(asked, source, sets.has_unanswerable, training=True)
        settings = replace(settings, **raised_limits(settings, source, lineage.open_limits, questions))
        settings = with_needed_window(settings, asked, source, questions)
        task = cluster.on_every_rank(
            partial(task_class, source, settings, overrides.compute_loss, overrides.compute_metrics)
        )
        cluster.on_rank_zero(lambda: require_best_metric(metric, task, sets.held_out[0].examples))
        return settings, task, questions

    def _find_start(
        self,
        run: Run,
        rules: ResumeRules,
        settings: Config,
        source: Source,
        model: Model,
        code: CodeIdentity,
        sets: QuestionSets,
        methods: list[Method],
    ) -> tuple[dict[str, Any], Start]:
        """Describes this run, which is known by its starting weights, and compares that with what is on the disk."""
        cluster = self._cluster
        if mismatch := tokenizer_mismatch(source, cluster):
            log.warning("%s", mismatch)
        inputs = {name: digest for method in methods for name, digest in method.contents.items()}
        record = cluster.on_rank_zero(partial(describe_run, settings, code, run.paths, source, model, sets, inputs))
        running = cluster.agreed("record", lambda: record)
        code = code.as_recorded(running)  # A rank that joins on another processor rounds its probes otherwise.
        record["course"] |= code.course
        cluster.on_rank_zero(lambda: require_same_job(running, record))
        inherited = migrate.inherited_settings(self.config, source)
        # Only calling a caller's metrics tells what they compute now.
        rules = replace(rules, inherited=inherited, scores_again=bool(self._overrides.compute_metrics))
        return record, cluster.agreed("start", lambda: find_start(record, rules, run, settings))

    def _recall(
        self, run: Run, finished: dict[str, Any], settings: Config, model: Model, task: Task
    ) -> dict[str, float]:
        global_batch = BatchSplit.of(settings, self._cluster.size).global_batch
        log_finished_run(finished, run.paths.output_dir, global_batch, settings.precision)
        lineage = replace(self._starting_lineage(), trained_on=frozenset(trained_contexts(finished)))
        self._note_trained(model, settings, lineage)
        load_saved_weights(model, run.paths.output_dir, self._cluster)
        path = run.paths.output_dir / CALIBRATION
        self._calibration = self._cluster.on_rank_zero(partial(calibration_at, path, task.name))
        return finished["results"]

    def _build_step(
        self,
        settings: Config,
        execution: Execution,
        split: BatchSplit,
        task: Task,
        model: Model,
        questions: DataPreparation,
        methods: list[Method],
    ) -> TrainStep:
        task.start_head(model)
        # Each number of lanes that a pass fills would be traced.
        execution = replace(execution, lanes=min(execution.lanes, split.smallest_pass))
        plan = plan_learning(task, Trainable(model, self._cluster), execution, split, questions, settings)
        for method in methods:
            plan = method.applied_to(plan, model)
        return TrainStep(plan, settings, execution, split, self._cluster, self._overrides.optimizer)

    def _plan_steps(
        self,
        settings: Config,
        task: Task,
        step: TrainStep,
        data: QuestionSets,
        methods: list[Method],
        checkpoint: Checkpoint | None,
    ) -> tuple[Schedule, Stream, Batches]:
        """Now that all the windows are known: how many steps there are, and the batches of each."""
        cluster, train, global_batch = self._cluster, data.train, step.split.global_batch
        assert train
        stream = cluster.on_every_rank(lambda: Stream.of(train.windows, settings.seed, settings.negative_ratio))
        own = self._overrides.schedule and devices.on_the_host(self._overrides.schedule)
        schedule = cluster.on_every_rank(
            lambda: Schedule.of(settings, window_count=stream.epoch_size, global_batch=global_batch, own=own)
        )
        # A teacher may need the device next.
        cluster.on_every_rank(lambda: step.wait_until_compiled(checkpoint.progress.step if checkpoint else 0))

        def with_data() -> Batches:
            batcher = step.sample_batcher.over(train.windows)
            for method in methods:
                batcher = method.with_data(batcher, train, schedule.total_steps * global_batch)
            return batcher

        return schedule, stream, cluster.together(with_data)

    def _state_of(
        self, run: Run, settings: Config, schedule: Schedule, progress: Progress, step: TrainStep
    ) -> RunState:
        return RunState(
            run_name=run.paths.run_name,
            config=settings,
            model=step.trainable.model.for_caller,
            logging_dir=run.paths.logging_dir,
            output_dir=run.paths.output_dir,
            total_steps=schedule.total_steps,
            rank=self._cluster.rank,
            history=progress.history,
            _shows_bars=shows_bars(settings),
            _step_graph=step.graph,
        )

    def _publish(
        self,
        run: Run,
        record: dict[str, Any],
        training: dict[str, Any],
        results: dict[str, Results],
        task: Task,
        trainable: Trainable,
        exporter: Exporter,
    ) -> Calibration | None:
        given = self._overrides
        has_own_examples = given.eval_examples is not None or (
            given.train_examples is not None and not self.config.validation_file
        )
        origin_of = origins_in_training(record, self.config, has_own_examples=has_own_examples)
        first = next(iter(results.values()))
        calibration = first.calibration or fit_calibration(results, origin_of)
        with publishing_run(run, record, self.config) as folder:
            exporter.snapshot()(folder)
            trainable.write_extras(folder)
            if calibration:
                calibration.write(folder / CALIBRATION)
            write_sets(results, folder, origin_of, calibration)
            write_json(folder / "train_results.json", training)
            write_text(folder / CARD, model_card(record, training, task, first.examples))
        return calibration

    def evaluate(self, examples: Any = None) -> dict[str, float]:
        """Scores the model as it is now, by default on the validation data. It writes no results."""
        with watched(self.config.stall_timeout):
            select = partial(self._select, lineage=self._current_lineage(), training=False, eval_examples=examples)
            answered = self._current_model().answer(select)
            scores = self._cluster.on_rank_zero(lambda: answered.scores)
            log_baselines(answered.results)
            return scores

    def predict(self, examples: Any) -> list[dict[str, Any]]:
        """For each question: `id`, `answer`, `score`, `confidence`, and `start` and `end` in characters.

        With `top_k` or `multi_span`, it also has a list of `answers`.
        """
        with watched(self.config.stall_timeout):
            results = Predictor._around(self._current_model())._results_for(examples)
            return self._cluster.on_rank_zero(lambda: results.summaries(self.config.top_k) if results else [])

    def save_model(self, path: str | PathLike[str]) -> None:
        """Writes the model as it is now, as a folder that PyTorch's transformers and `--model` load."""
        model, source = self._load_model(), self._open_source()

        def write(folder: Path) -> None:
            Exporter(model, source.tokenizer).snapshot()(folder)
            if calibration := self._calibration if self._trained_with else own_calibration(source):
                calibration.write(folder / CALIBRATION)

        def save() -> None:
            settings = self._trained_with or resolve_settings(self.config, source, has_unanswerable=False)
            record = {"settings": saved_settings(settings), "has_random_head": model.has_random_head}
            record |= self._current_lineage().to_record()
            publish_model(Path(path), record, write)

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
        elif self._model.stock is not None:  # The caller may have replaced variables, as by resizing the embeddings.
            self._model = as_model(self._model.stock)
        return self._model

    def _select(
        self, labels: Labels, lineage: Lineage, *, training: bool = True, eval_examples: Any = None
    ) -> Selection:
        examples = (
            self._overrides.train_examples,
            self._overrides.eval_examples if eval_examples is None else eval_examples,
        )
        return select_examples(self.config, *examples, training=training, labels=labels, trained_on=lineage.trained_on)

    def _current_model(self) -> OneModel:
        """Its graph reads the variables as they are, so it is made again only for other variables or settings."""
        model, source, cluster = self._load_model(), self._open_source(), self._cluster
        settings = self._trained_with or self.config
        made_for = ([variable.ref() for variable in model.variables], settings, self._calibration)
        if self._answering and self._answering[0] == made_for:
            return self._answering[1]
        if self._trained_with:  # The source's calibration is of the weights that it started from.
            own = self._calibration
        else:
            # Scoring a model before it trains is a common way to get a baseline, so an unfit one is not refused.
            reason = tokenizer_mismatch(source, cluster) or weights_unfit(source, model, cluster)
            if reason := reason or head_mismatch(settings, source):
                log.warning("%s", reason)
            own = cluster.on_rank_zero(partial(own_calibration, source))
        lineage, compute_metrics = self._current_lineage(), self._overrides.compute_metrics
        self._answering = made_for, OneModel(settings, source, cluster, own, model, compute_metrics, lineage)
        return self._answering[1]

    def _note_trained(self, model: Model, settings: Config, lineage: Lineage) -> None:
        self._trained_with, self._lineage, self._calibration, self._answering = settings, lineage, None, None
        lineage.attach_to(model.for_caller)
        model.mark_head(is_random=False)
        mark_multi_span(model.config, is_on=bool(settings.multi_span))

    def _restore_starting_weights(self) -> None:
        """A run is known by its starting weights, so calling `train` again needs them in order to resume."""
        files = self._open_source().files
        if not self._trained_with:  # A model that the caller has had may differ from its files.
            self._starting_tensors = copies_of(self._load_model().weights) if self._model else None
        elif self._starting_tensors:
            self._load_model().assign(self._starting_tensors)
        elif files:
            reload_weights(self._load_model(), files, seed=self.config.seed)

    def _save_starting_model(self, path: Path) -> None:
        current = copies_of(self._load_model().weights)
        try:
            self._restore_starting_weights()
            self.save_model(path)
            (path / CALIBRATION).unlink(missing_ok=True)
        finally:
            self._load_model().assign(current)


def _calibration_to_keep(run: Run, start: Start, task: Task) -> Calibration | None:
    """Returns the calibration of a finished run that is only scored or written again."""
    record = own_record(run.paths)
    if not (start.checkpoint and record.get("finished")) or start.resumed_from != record.get("resumed_from"):
        return None
    found, asked = calibration_at(run.paths.output_dir / CALIBRATION, task.name), task.settings.span_threshold
    return with_span_threshold(found, asked) if found and asked is not None else found


def _as_reusable(examples: Any) -> Any:
    """A stream can be read only once."""
    if isinstance(examples, dict):
        return {name: _as_reusable(each) for name, each in examples.items()}
    return list(examples) if isinstance(examples, Iterator) else examples
