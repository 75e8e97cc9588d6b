"""All that comes before the first step: the checks, the data, the run's files and the model, cheapest first."""

import json
import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from squad_job.config import EVALUATION_TAGS, Config, require_known_metric, saved_settings
from squad_job.errors import InputError
from squad_job.evaluation.scoring import Rules, score
from squad_job.model.architecture import architecture_of
from squad_job.model.weights import weights_digest
from squad_job.places import Places
from squad_job.training.callbacks import Callbacks
from squad_job.training.checkpoints import Checkpoint
from squad_job.training.evaluator import Evaluator
from squad_job.training.execution import Execution
from squad_job.training.identity import ResumeRules, describe_run
from squad_job.training.learning import Learning, Visits
from squad_job.training.methods import Method, load_methods
from squad_job.training.naming import find_places
from squad_job.training.plan import BatchSplit, Cadence, Schedule, steps_of
from squad_job.training.progress import Progress
from squad_job.training.question_sets import DataPreparation, QuestionSet, RunData
from squad_job.training.run import Run
from squad_job.training.step import TrainStep
from squad_job.training.trackers import Tracker, load_trackers, require_reachable
from squad_job.training.trainable import Trainable
from squad_job.training.upgrade import Upgrade, is_from_1_0
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)

_SAMPLE_QUESTIONS = 1024


@dataclass(frozen=True)
class Finished:
    """The run has nothing left to do."""

    output_dir: Path
    results: dict[str, float]


@dataclass(frozen=True)
class Prepared:
    bench: Workbench
    config: Config  # as it runs: a resume may keep another batch split or precision than the bench's
    rules: ResumeRules
    places: Places
    run: Run  # Only rank 0's holds the lease and knows the record.
    record: dict[str, Any]
    train: QuestionSet
    held_out: list[QuestionSet]
    trained_contexts: str
    checkpoint: Checkpoint | None  # Only rank 0 need see its folder.
    progress: Progress
    split: BatchSplit
    schedule: Schedule
    cadence: Cadence
    execution: Execution
    learning: Learning
    step: TrainStep
    evaluator: Evaluator
    callbacks: Callbacks
    trackers: dict[str, Tracker]


def prepare_run(config: Config, bench: Workbench, rules: ResumeRules, cleanup: ExitStack) -> Prepared | Finished:
    cluster, parts = bench.cluster, bench.parts
    cluster.together(lambda: Cadence.of(config))
    trackers = cluster.together(lambda: load_trackers(config), here=cluster.is_first) or {}
    callbacks = cluster.together(lambda: Callbacks(trackers, parts.callbacks))
    if not parts.compute_metrics:
        metric, tags = config.metric_for_best_model, bench.task.tags
        cluster.together(lambda: require_known_metric(metric, "--metric_for_best_model", tags))
    places = cluster.from_first(lambda: find_places(bench))
    run = Run(config, places, rules)
    cluster.from_first(run.check_folders)
    if revision := cluster.from_first(lambda: run.revision_to_keep(bench.revision)):
        log.info("%s has changed on the Hub. This run keeps its revision %s", config.model_name_or_path, revision)
        bench.keep_revision(revision)

    methods = load_methods(bench)
    preparation = bench.begin_preparing(lambda: bench.select(training=True))
    cleanup.callback(preparation.close)
    data = preparation.without_windows
    cluster.from_first(lambda: _require_best_metric(bench.config, data))
    cleanup.callback(run.release)
    cluster.from_first(run.claim)

    if mismatch := bench.tokenizer_mismatch():
        log.warning("%s", mismatch)
    model = bench.load_model()
    record = cluster.from_first(
        lambda: describe_run(
            bench.config,
            parts,
            places,
            data,
            revision=bench.revision,
            weights_digest=weights_digest(model),
            tokenizer_digest=bench.encoder.behaviour,
            architecture=architecture_of(model.config.to_dict()),
            method_contents={name: each for method in methods for name, each in method.contents.items()},
        )
    )
    upgrade = Upgrade.of(config, bench.record.get("settings", {}), data)
    if output := cluster.from_first(lambda: run.finished_output(record, upgrade)):
        for warning in (*output.get("training_warnings", ()), *chain(*output.get("score_warnings", {}).values())):
            log.warning("%s", warning)
        _note_ignored_flags(config, output, cluster.size)
        return Finished(places.output_dir, output["results"])

    checkpoint = cluster.from_first(run.starting_point)
    if checkpoint is None and not rules.is_trial:
        cluster.from_first(lambda: require_reachable(trackers))
    # Rank 0 chooses, as ranks on unlike devices would choose unlike precisions.
    split, execution = cluster.from_first(lambda: _how_to_run(bench, checkpoint))
    running = _as_it_runs(bench, split, execution)
    record["settings"] = json.loads(json.dumps(saved_settings(running)))
    run.note_settings(record["settings"])
    progress = checkpoint.progress if checkpoint else Progress(split.global_batch, execution.precision)
    learning = plan_learning(bench, execution, split, preparation, methods)
    step = TrainStep(learning, bench.config, execution, split, cluster, parts.optimizer)
    evaluator = bench.evaluator(execution)
    cluster.together(lambda: step.trace(progress.step))
    cluster.together(lambda: evaluator.trace(learning.batcher.windows))
    for compilations in (step.compilations, evaluator.compilations):  # The first evaluation waits for its own.
        compilations.start()
        cleanup.callback(compilations.close)

    data = bench.finish_preparing(preparation)
    train = data.train
    assert train
    schedule = cluster.together(
        lambda: Schedule.of(
            config, window_count=len(train.windows), global_batch=split.global_batch, own=parts.schedule
        )
    )
    if checkpoint and is_from_1_0(checkpoint.record):
        for advice in bench.task.changes_since_1_0(train.windows):
            log.warning("Release 1.0.0 began this run, which goes on with other labels: %s", advice)
    cluster.together(lambda: step.wait_until_compiled(progress.step))
    batcher = learning.batcher.over(train.windows)
    for method in methods:
        batcher = method.with_data(batcher, train, Visits(config.seed, schedule.total_steps * split.global_batch))
    return Prepared(
        bench,
        running,
        rules,
        places,
        run,
        record,
        train,
        data.held_out,
        data.trained_contexts,
        checkpoint,
        progress,
        split,
        schedule,
        _cadence_for(config, schedule.total_steps),
        execution,
        replace(learning, batcher=batcher),
        step,
        evaluator,
        callbacks,
        trackers,
    )


def plan_learning(
    bench: Workbench, execution: Execution, split: BatchSplit, preparation: DataPreparation, methods: list[Method]
) -> Learning:
    """From a sample of the windows, which is enough to choose the shapes, so that compiling need not wait for all."""
    sample, window_count = preparation.sample(_SAMPLE_QUESTIONS if execution.static_shapes else 1)
    grids = execution.training_grids(sample.lengths, split, steps_of(bench.config, window_count, split.global_batch))
    model, batcher = bench.load_model(), bench.task.batcher(execution, sample, split.batch_size, grids)
    learning = Learning(bench.task.objective(model, execution), batcher, Trainable(model, bench.cluster))
    for method in methods:
        learning = method.applied_to(learning)
    return learning


def _note_ignored_flags(config: Config, output: dict[str, Any], ranks: int) -> None:
    global_batch = BatchSplit.of(config, ranks).global_batch
    if global_batch != output["global_batch"] or config.precision not in ("auto", output["precision"]):
        log.warning(
            "These results are from a global batch of %d in %s, not from this command's batch and precision. For a new "
            "run, choose another --run_name.",
            *(output["global_batch"], output["precision"]),
        )


def _how_to_run(bench: Workbench, checkpoint: Checkpoint | None) -> tuple[BatchSplit, Execution]:
    config = bench.config
    split = BatchSplit.of(config, bench.cluster.size)
    execution = bench.execution(training=True)
    if checkpoint:
        saved = checkpoint.progress
        if saved.global_batch != split.global_batch:
            asked, split = split.global_batch, split.keeping(saved.global_batch)
            log.warning("These flags and ranks give a global batch of %d, but a resume keeps %s", asked, split)
        if saved.precision != execution.precision:
            log.warning("A resume keeps the checkpoint's precision, %s, not %s", saved.precision, execution.precision)
            execution = replace(execution, precision=saved.precision)
    return split, execution


def _as_it_runs(bench: Workbench, split: BatchSplit, execution: Execution) -> Config:
    kept = execution.precision != bench.execution(training=True).precision
    return replace(
        bench.config,
        per_gpu_batch_size=split.batch_size,
        gradient_accumulation_steps=split.accumulation,
        precision=execution.precision if kept else bench.config.precision,
    )


def _cadence_for(config: Config, total_steps: int) -> Cadence:
    cadence, patience = Cadence.of(config, total_steps), config.early_stopping_patience
    every = cadence.of_metric(config.metric_for_best_model)
    if cadence != Cadence.of(config):
        log.info("The run has only %d steps, so it is evaluated every %d to find its best model", total_steps, every)
    if patience and every * (patience + 1) >= total_steps:
        log.warning(
            "With an evaluation every %d of %d steps, --early_stopping_patience %d can never stop the run. Lower it, "
            "or evaluate more often.",
            *(every, total_steps, patience),
        )
    return cadence


def _require_best_metric(config: Config, data: RunData) -> None:
    metric, examples = config.metric_for_best_model, data.held_out[0].examples
    rules = Rules.of(examples, bool(config.version_2_with_negative), config.language)
    if metric in EVALUATION_TAGS and metric not in [f"eval_{key.lower()}" for key in score(examples, {}, rules)]:
        raise InputError(f"The validation data gives no {metric}. Choose another --metric_for_best_model.")
