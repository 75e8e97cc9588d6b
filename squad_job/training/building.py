"""Decides how a run goes on its ranks' devices, and puts together what its step learns."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from squad_job.config import Config
from squad_job.config.groups import LengthSettings
from squad_job.data.order import BatchSplit
from squad_job.errors import InputError
from squad_job.methods.base import LearningPlan, Method, Trainable
from squad_job.model.files.record import RunRecord
from squad_job.model.kernels.execution import Execution
from squad_job.model.weights import Model
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.checkpoints.progress import Progress
from squad_job.tasks.base import Task
from squad_job.training.schedule import steps_of

log = logging.getLogger(__name__)

_SAMPLE_QUESTIONS = 1024


def choose_how_to_run(
    settings: Config, task: Task, ranks: int, checkpoint: Checkpoint | None, first_fold: RunRecord | None
) -> tuple[Config, Execution, Progress]:
    """Returns the settings as they will really run: with the checkpoint's or the first fold's batch and precision."""
    split, execution = BatchSplit.of(settings, ranks), task.execution(settings, training=True)
    precision = settings.precision
    like_first_fold = Progress(first_fold["global_batch"], first_fold["precision"]) if first_fold else None
    if saved := checkpoint.progress if checkpoint else like_first_fold:
        if saved.global_batch != split.global_batch:
            asked, split = split.global_batch, split.keeping(saved.global_batch)
            log.warning("These flags and ranks give a global batch of %d, but a resume keeps %s", asked, split)
        if saved.precision != execution.precision:
            log.warning("A resume keeps the checkpoint's precision, %s, not %s", saved.precision, execution.precision)
            precision, execution = saved.precision, replace(execution, precision=saved.precision)
    progress = saved or Progress(split.global_batch, execution.precision)
    return replace(settings, **split.as_settings, precision=precision), execution, progress


def sample_size(execution: Execution) -> int:
    """Returns how many questions it takes to choose the step's shapes, so that compiling need not wait for all."""
    return _SAMPLE_QUESTIONS if execution.static_shapes else 1


def plan_learning(
    task: Task,
    methods: Sequence[Method],
    model: Model,
    execution: Execution,
    split: BatchSplit,
    sample: tuple[Any, float],
    length: LengthSettings,
) -> LearningPlan:
    """Returns the loss, the batcher and the weights that learn. `sample` has some windows, and the number of all."""
    task.start_head(model)
    trainable, (windows, window_count) = Trainable(model), sample
    grids = execution.training_grids(windows.lengths, split, steps_of(length, window_count, split.global_batch))
    batcher = task.batcher(execution, windows, split.batch_size, grids)
    plan = LearningPlan(task.objective(model, execution), batcher, trainable)
    choosers = []  # of the weights that learn
    for method in methods:
        before, plan = plan.trainable, method.applied_to(plan, model)
        choosers += [f"--{method.switch}"] * (plan.trainable is not before)
    if len(choosers) > 1:
        raise InputError(f"{' and '.join(choosers)} each choose which weights learn. Give one of them.")
    return plan
