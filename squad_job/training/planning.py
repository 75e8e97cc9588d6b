"""How a run will go on this cluster: its share of each batch, its precision, and what its step is made from."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from squad_job.config import Config
from squad_job.config.groups import EVALUATION_TAGS, LengthSettings
from squad_job.data.examples import Example
from squad_job.data.order import BatchSplit, Stream
from squad_job.data.question_sets import DataPreparation, QuestionSets
from squad_job.errors import InputError
from squad_job.evaluation.scoring import Rules, score
from squad_job.inference.evaluator import Evaluator
from squad_job.methods.base import LearningPlan, Trainable
from squad_job.model.kernels.execution import Execution
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.checkpoints.progress import Progress
from squad_job.runtime.cluster import Cluster
from squad_job.tasks.base import Task
from squad_job.training.schedule import Schedule, steps_of
from squad_job.training.step import TrainStep

log = logging.getLogger(__name__)

_SAMPLE_QUESTIONS = 1024


def choose_how_to_run(
    settings: Config, task: Task, ranks: int, checkpoint: Checkpoint | None
) -> tuple[Config, Execution, Progress]:
    """A resume keeps its global batch and its precision. The settings come back as they will really run."""
    split, execution = BatchSplit.of(settings, ranks), task.execution(settings, training=True)
    precision = settings.precision
    if checkpoint:
        saved = checkpoint.progress
        if saved.global_batch != split.global_batch:
            asked, split = split.global_batch, split.keeping(saved.global_batch)
            log.warning("These flags and ranks give a global batch of %d, but a resume keeps %s", asked, split)
        if saved.precision != execution.precision:
            log.warning("A resume keeps the checkpoint's precision, %s, not %s", saved.precision, execution.precision)
            precision, execution = saved.precision, replace(execution, precision=saved.precision)
    progress = checkpoint.progress if checkpoint else Progress(split.global_batch, execution.precision)
    return replace(settings, **split.as_settings, precision=precision), execution, progress


def plan_learning(
    task: Task,
    trainable: Trainable,
    execution: Execution,
    split: BatchSplit,
    questions: DataPreparation,
    length: LengthSettings,
) -> LearningPlan:
    """From a sample of the windows, which is enough to choose the shapes, so that compiling need not wait for all."""
    sample, window_count = questions.sample(_SAMPLE_QUESTIONS if execution.static_shapes else 1)
    grids = execution.training_grids(sample.lengths, split, steps_of(length, window_count, split.global_batch))
    batcher = task.batcher(execution, sample, split.batch_size, grids)
    return LearningPlan(task.objective(trainable.model, execution), batcher, trainable)


def start_compiling(step: TrainStep, update: int, evaluator: Evaluator, cluster: Cluster, cleanup: ExitStack) -> None:
    """Both compile while the data is tokenized. The first step and the first evaluation each wait for their own."""
    cluster.on_every_rank(lambda: step.trace(update))
    cluster.on_every_rank(lambda: evaluator.trace(step.sample_batcher.windows))
    for compilations in (step.compilations, evaluator.compilations):
        compilations.start()
        cleanup.callback(compilations.close)


def require_best_metric(metric: str, task: Task, examples: Sequence[Example]) -> None:
    rules = Rules.of(examples, bool(task.settings.version_2_with_negative), task.settings.language)
    if metric in EVALUATION_TAGS and metric not in [f"eval_{key.lower()}" for key in score(examples, {}, rules)]:
        raise InputError(f"The validation data gives no {metric}. Choose another --metric_for_best_model.")


def log_plan(run_name: str, data: QuestionSets, stream: Stream, schedule: Schedule, step: TrainStep) -> None:
    assert data.train
    count = len(data.train.windows)
    windows = f"{count} windows" + f", of which an epoch has {stream.epoch_size}" * (stream.epoch_size < count)
    log.info(
        f"Run {run_name}: {data.train.questions} questions make {windows}. It takes "
        f"{schedule.total_steps} steps, each on {step.split}, with --batching {step.execution.batching} in "
        f"{step.execution.precision}"
    )
