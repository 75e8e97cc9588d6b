"""Runs the whole job: plan, build, loop and publish. Read `_run` first.

Every rank comes through here. The other parts offer plain functions, and this file says which ranks run each.
"""

import gc
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from squad_job.config import Config
from squad_job.config.roles import saved_settings
from squad_job.data.order import BatchSplit, Stream
from squad_job.data.overlap import trained_contexts, unpacked
from squad_job.data.question_sets import Questions, QuestionSet, QuestionSets
from squad_job.data.selection import Selection, select_examples
from squad_job.data.splits import Split
from squad_job.data.windows import Batcher
from squad_job.distributed import joining
from squad_job.distributed.cluster import Cluster
from squad_job.distributed.world import World
from squad_job.errors import InputError, NotFinite, count_of
from squad_job.evaluation.results import Results
from squad_job.evaluation.score_sheet import ScoreSheet
from squad_job.folds import failures_of, fold_settings, joined_answers
from squad_job.inference.calibrations import calibration_at
from squad_job.inference.caveats import with_caveats
from squad_job.inference.run_windows import Workers, fill_cache, lead, run_windows
from squad_job.inference.tf_runner import TensorFlowRunner
from squad_job.methods.base import Method, Trainable, load_methods
from squad_job.model.files.record import CALIBRATION, RunRecord
from squad_job.model.kernels.execution import Execution
from squad_job.model.memory import require_room
from squad_job.model.weights import Model
from squad_job.plan import RunPlan, RunRequest, find_run, make_plan, require_sound_flags
from squad_job.resolving import with_model_defaults
from squad_job.runs import migrate
from squad_job.runs.checkpoints.saver import Saver
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.identity import describe_run, require_same_job
from squad_job.runs.lineage import Lineage
from squad_job.runs.outputs import begin_run, own_record
from squad_job.runs.paths import RunPaths
from squad_job.runs.resuming import Start, find_start, log_finished_run
from squad_job.runs.run import Run
from squad_job.runtime import devices, watchdog
from squad_job.tasks.base import Task
from squad_job.tracking.builtin import load_trackers
from squad_job.training.baseline import Baseline
from squad_job.training.building import choose_how_to_run, plan_learning, sample_size
from squad_job.training.cadence import with_cadence
from squad_job.training.callbacks import Callbacks
from squad_job.training.evaluation import Evaluation, OutOfFold
from squad_job.training.loop import Job, Loop, supervising
from squad_job.training.publishing import Published, calibration_to_keep, log_verdicts, publish
from squad_job.training.schedule import Schedule
from squad_job.training.state import TrainState, load_saved_weights
from squad_job.training.step import TrainStep
from squad_job.working_model import WorkingModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Setup:
    """What each rank has made from the plan, before it is known where the run starts."""

    request: RunRequest
    working: WorkingModel
    plan: RunPlan
    run: Run
    code: CodeIdentity
    callbacks: Callbacks
    task: Task
    methods: list[Method]
    questions: Questions
    model: Model
    undo_adapting: Callable[[], None]  # of the model to an earlier release's run


def train(request: RunRequest, working: WorkingModel) -> dict[str, float]:
    """Starts or resumes a run, or recalls a finished one, and returns the content of `eval_results.json`."""
    world = joining.start()
    try:
        with watchdog.watching(request.config.stall_timeout), world.running(), ExitStack() as cleanup:
            return _run(request, working, world, cleanup)
    finally:
        if not request.ends_the_process:
            gc.collect()  # Graphs hold cycles, and Python's collector does not see how much memory they keep.


def _run(request: RunRequest, working: WorkingModel, world: World, cleanup: ExitStack) -> dict[str, float]:
    """Runs the job's stages in order. The cheap ones come first, so that bad input fails early."""
    setup = _plan_and_load(request, working, world, cleanup)
    record, start = _find_start(setup, world)
    if start.finished:
        return world.together(partial(_recall, setup, start.finished))
    if request.config.folds and not request.out_of_fold:
        selection = world.cluster.on_rank_zero(setup.questions.selection)
        cleanup.close()
        return _run(_cross_validate(setup, selection, world), working, world, cleanup)
    if not start.checkpoint:
        if setup.plan.defaults.version != request.rules.defaults_version:  # It only replaces an earlier release's run.
            setup.undo_adapting()
            cleanup.close()
            return _run(replace(request, replaces_earlier_run=True), working, world, cleanup)
        if not request.reporter:  # A search checks the trackers' servers once, before its trials.
            world.decide(setup.callbacks.require_reachable)

    job = _build(setup, record, start, world, cleanup)
    for other in request.also_restarts:
        world.cluster.on_rank_zero(partial(begin_run, Run.at(other), restart=True))

    def train_and_publish(cluster: Cluster) -> Published:
        """An elastic job runs this again on each new cluster."""
        loop = Loop(job, cluster, world)
        if not loop.take_over():
            job.state.begin(cluster, start.checkpoint)
            job.log_summary()
        loop.train()
        exported_step = loop.score_final_model()
        published = cluster.on_rank_zero(partial(publish, job, loop.evaluation, exported_step, request.overrides))
        working.calibration = published.calibration
        job.state.note_results(published.scores, loop.evaluation.scored_answers())
        return published

    with supervising(job, world, ends_the_process=request.ends_the_process):
        published = world.together(train_and_publish, job.state)
    if not request.fold_of:
        log_verdicts(published, setup.plan.folds_advice)
    return published.scores


def _plan_and_load(request: RunRequest, working: WorkingModel, world: World, cleanup: ExitStack) -> _Setup:
    """Has rank 0 plan the run, start to tokenize and take the run's lock. Every rank then loads the weights."""
    cluster, config, overrides = world.cluster, request.config, request.overrides
    with cluster.sharing_errors():
        require_sound_flags(config)
        trackers = load_trackers(config.report_to, config.profile_steps) if cluster.is_rank_zero else {}
        callbacks = Callbacks(trackers, request.callbacks)
    open_on_all_ranks(cluster, working)
    with cluster.sharing_errors():
        if not request.replaces_earlier_run:  # Otherwise this is the second attempt.
            working.restore_starting_weights()
        code = CodeIdentity.of(overrides, with_model_defaults(config, working.source))

    found = world.decide(partial(find_run, config, working.source, code, working.given_model(), world.size))
    if found.files and found.files.revision != working.source.revision:
        cluster.rank_zero_first(partial(working.open, found.files))
    source, read = working.source, cache(request.read)
    plan = cluster.on_rank_zero(partial(make_plan, request, found, source, working.starting_lineage(), read))

    with cluster.sharing_errors():
        task = plan.task_class(source, plan.settings, overrides.compute_loss, overrides.compute_metrics)
        select = partial(read, task.labels, plan.defaults.never_held_out(plan.lineage), plan.settings.group_column)
        questions = Questions(select, plan.questions, plan.settings, *plan.defaults.windowings(task))
        cleanup.callback(questions.close)
        require_room(source.config, plan.settings, training=True)
    methods = cluster.on_rank_zero(partial(load_methods, plan.settings, task))
    cluster.on_rank_zero(questions.start_tokenizing)

    run = Run.at(plan.paths, request.fold_of)
    cleanup.callback(run.lock.release)
    run.lock.job = world.decide(partial(run.lock.claim, is_jobs_first=not (request.fold_of or request.out_of_fold)))
    load_on_all_ranks(cluster, working)
    _hold_weights_alike(working, world)
    undo = plan.defaults.adapt(model := working.load())
    callbacks.around_own = cleanup.enter_context(working.held_by_a_run()).lent
    code = code.as_recorded(found.earlier)
    return _Setup(request, working, plan, run, code, callbacks, task, methods, questions, model, undo)


def _hold_weights_alike(working: WorkingModel, world: World) -> None:
    """Moves the weights into transformers' class on all ranks if any has them there, where their order is another."""
    is_stock = working.load().stock is not None
    (on_any_rank,) = world.cluster.any([is_stock])
    if world.decide(lambda: on_any_rank):
        working.for_caller()
    elif is_stock:  # An elastic job cannot ask each rank in time.
        raise InputError("This rank has read trainer.model, but rank 0 has not. Read it on every rank.").alone()


def _find_start(setup: _Setup, world: World) -> tuple[RunRecord, Start]:
    """Returns the run's record, which includes a hash of its starting weights, and compares that with the disk."""
    request, plan, source = setup.request, setup.plan, setup.task.source
    inputs = {name: digest for method in setup.methods for name, digest in method.contents.items()}
    describe = partial(describe_run, plan.settings, setup.code, plan.paths, source, setup.model, plan.questions, inputs)
    own = world.cluster.on_rank_zero(describe)
    record = world.decide(lambda: own)
    own["course"] |= setup.code.as_recorded(record).course  # Another processor rounds the code's probes otherwise.
    world.cluster.on_rank_zero(partial(require_same_job, record, own))
    rules = replace(
        request.rules,
        inherited=migrate.inherited_settings(request.config, source),
        scores_again=bool(request.overrides.compute_metrics),  # Only calling it tells what it computes now.
    )
    return record, world.decide(partial(find_start, record, rules, setup.run, plan.settings))


def _recall(setup: _Setup, finished: RunRecord, cluster: Cluster) -> dict[str, float]:
    """Loads a finished run's model, and returns the scores that it saved."""
    working, settings, folder = setup.working, setup.plan.settings, setup.plan.paths.output_dir
    log_finished_run(finished, folder, BatchSplit.of(settings, cluster.size).global_batch, settings.precision)
    working.note_trained(settings, replace(setup.plan.lineage, trained_on=frozenset(trained_contexts(finished))))
    load_saved_weights(cluster, Trainable(setup.model), folder)
    working.calibration = cluster.on_rank_zero(partial(calibration_at, folder / CALIBRATION, setup.task.name))
    return finished["results"]


def _cross_validate(setup: _Setup, selection: Selection, world: World) -> RunRequest:
    """Trains, resumes or recalls each fold as a run of its own. Returns the last run's request, with their answers."""
    request, working, plan, cluster = setup.request, setup.working, setup.plan, world.cluster
    configs = [fold_settings(request.config, plan.settings, plan.paths, n + 1) for n in range(len(selection.folds))]
    fold_paths = [RunPaths.of(config, setup.model.config.model_type, str(config.run_name)) for config in configs]
    # The first fold discards them all once its checks have passed, so that the command without --restart then resumes.
    restarted = (*fold_paths[1:], plan.paths) if request.config.restart else ()
    run, answers, first_fold = Run.at(plan.paths), [], None
    with cluster.sharing_errors():
        rewind_callbacks = setup.callbacks.rewinder()
    try:
        cluster.on_rank_zero(partial(run.lock.claim, is_jobs_first=False))
        for number, (config, fold) in enumerate(zip(configs, selection.folds, strict=True), 1):
            log.info("Fold %d of %d holds out %s", number, len(configs), count_of(len(fold.held_out), "question"))
            overrides = replace(request.overrides, train_examples=fold.train, eval_examples=fold.held_out)
            own = RunRequest(
                config,
                overrides,
                request.rules,
                fold_of=plan.paths.run_name,
                first_fold=first_fold,
                also_restarts=restarted,
            )
            with ExitStack() as cleanup:
                _run(own, working, world, cleanup)
            if number == 1:
                first_fold, restarted = cluster.on_rank_zero(partial(own_record, fold_paths[0])), ()
            answer = partial(_answers_of_fold, working, config, fold)
            answers.append(lead(cluster, answer, working.loaded_for_answering()))
            with cluster.sharing_errors():
                rewind_callbacks()
            gc.collect()
    finally:
        run.lock.release()
    log.info("The folds have given the scores. The last run trains on all the questions")
    out_of_fold = joined_answers(answers, selection, cluster.on_rank_zero(partial(failures_of, fold_paths)))
    return replace(request, out_of_fold=out_of_fold, first_fold=first_fold)


def _answers_of_fold(working: WorkingModel, config: Config, fold: Split, workers: Workers) -> Mapping[str, Results]:
    """Has the model, as a fold has just left it, answer that fold's held-out questions and any copies of them."""
    select = partial(select_examples, config, fold.train, fold.held_out, training=False)
    return working.answering(workers, None).answer(lambda labels: select(labels=labels)).results


def _build(setup: _Setup, record: RunRecord, start: Start, world: World, cleanup: ExitStack) -> Job:
    """Compiles the step while the data is tokenized. The windows then give the run its length and its schedule."""
    cluster, plan, task = world.cluster, setup.plan, setup.task
    # Rank 0 chooses, as ranks on different devices would choose different precisions.
    choose = partial(choose_how_to_run, plan.settings, task, world.size, start.checkpoint, setup.request.first_fold)
    settings, execution, progress = world.decide(choose)

    def split_among(ranks: int) -> BatchSplit:
        return BatchSplit.of(plan.settings, ranks).keeping(progress.global_batch)

    sample = cluster.on_rank_zero(partial(setup.questions.sample, sample_size(execution)))
    if not setup.request.ends_the_process:
        cleanup.callback(setup.working.undo_unless_trained)
    with cluster.sharing_errors():
        step = _trace_step(setup, settings, execution, split_among(world.size), sample, progress.step)
        runner = TensorFlowRunner(task.inference(setup.model, execution), execution, settings)
        runner.trace(step.sample_batcher.windows)
    for compilations in (step.compilations, runner.compilations):
        compilations.start()
        cleanup.callback(compilations.close)

    data, lineage = _open_windows(setup, cluster)
    assert data.train
    with cluster.sharing_errors():
        stream = Stream.of(data.train.windows, settings.seed, settings.negative_ratio)
        own = setup.request.overrides.schedule and devices.on_the_host(setup.request.overrides.schedule)
        schedule = Schedule.of(settings, window_count=stream.epoch_size, global_batch=progress.global_batch, own=own)
        step.wait_until_compiled(progress.step)  # A teacher may need the device next.
    total_steps, windows_taken = schedule.total_steps, schedule.total_steps * progress.global_batch
    batcher = world.together(partial(_make_batcher, setup, step, data.train, windows_taken))
    settings = with_cadence(plan.defaults.cadence(settings, total_steps), total_steps)

    record = record | lineage.to_record() | {"defaults_version": plan.defaults.version}
    record |= {"settings": saved_settings(settings), "resumed_from": start.resumed_from}
    baseline = Baseline(task, plan.defaults.windowings(task)[0], data.held_out, settings, record, windows_taken)
    can_answer = world.decide(lambda: not setup.model.has_random_head)
    needs_baseline = can_answer and not setup.request.fold_of  # The folds' last run scores it on all their questions.
    before = world.together(partial(_score_start, baseline, setup.model, runner)) if needs_baseline else {}

    for_caller = setup.working.for_caller
    saver = Saver(setup.run, record, settings, cluster.on_rank_zero(setup.run.checkpoints.steps))
    cleanup.callback(saver.close)
    state = TrainState(setup.run, saver, settings, task, step, progress, total_steps, setup.callbacks, for_caller)
    calibration = world.decide(partial(calibration_to_keep, setup.run, start, task))
    setup.working.note_trained(plan.settings, lineage)
    kind = partial(OutOfFold, answers=answers) if (answers := setup.request.out_of_fold) else Evaluation
    evaluation = partial(kind, task, runner, data.held_out, earlier=calibration)
    return Job(state, task, data, stream, batcher, split_among, schedule, evaluation, before)


def _score_start(baseline: Baseline, model: Model, runner: TensorFlowRunner, cluster: Cluster) -> dict[str, ScoreSheet]:
    """Returns the starting model's scores, by set. Even in a resume, the variables still hold its weights."""
    if sheets := cluster.on_rank_zero(baseline.cached):
        return sheets
    cluster.broadcast(model.variables)
    try:
        outputs = [run_windows(runner, windows, cluster).outputs for windows in cluster.on_rank_zero(baseline.windows)]
    except NotFinite:  # Training then says what to do about it.
        return {}
    return cluster.on_rank_zero(partial(baseline.score, outputs))


def _trace_step(
    setup: _Setup, settings: Config, execution: Execution, split: BatchSplit, sample: tuple[Any, float], update: int
) -> TrainStep:
    lanes = min(execution.lanes, split.smallest_micro_batch)  # Each count would be traced.
    execution = replace(execution, lanes=lanes)
    learning = plan_learning(setup.task, setup.methods, setup.model, execution, split, sample, settings)
    step = TrainStep(learning, settings, execution, split, setup.request.overrides.optimizer)
    step.trace(update)
    return step


def _open_windows(setup: _Setup, cluster: Cluster) -> tuple[QuestionSets, Lineage]:
    """Waits for rank 0's windows, and opens them. It also returns the lineage that the trained model will have."""
    keys, lineage = cluster.on_rank_zero(setup.questions.wait), setup.plan.lineage
    data = cluster.rank_zero_first(partial(setup.questions.open, keys, with_examples=cluster.is_rank_zero))
    data = with_caveats(data, setup.task, lineage.trained_on, setup.request.out_of_fold)
    return data, replace(lineage, trained_on=frozenset(unpacked(cluster.on_rank_zero(lambda: data.trained_contexts))))


def _make_batcher(
    setup: _Setup, step: TrainStep, train_set: QuestionSet, windows_taken: int, cluster: Cluster
) -> Batcher:
    """Returns the batcher of all the training windows, with what the methods add, such as a teacher's logits."""
    batcher = step.sample_batcher.over(train_set.windows)
    for method in setup.methods:
        batcher = method.with_data(batcher, train_set, windows_taken, partial(fill_cache, cluster))
    return batcher


def open_on_all_ranks(cluster: Cluster, working: WorkingModel) -> None:
    """Opens the model's config and tokenizer, unless they are open. Rank 0 pins a name on the Hub to one commit."""
    if not working.is_open:
        cluster.rank_zero_first(partial(working.open, cluster.on_rank_zero(working.find_files)))


def load_on_all_ranks(cluster: Cluster, working: WorkingModel) -> Model:
    """Returns the model, having loaded it if need be. Each host downloads the weights only once."""
    open_on_all_ranks(cluster, working)
    if not working.is_loaded:
        cluster.rank_zero_first(working.source.download_weights)
        with cluster.sharing_errors():
            working.load()
    return working.load()
