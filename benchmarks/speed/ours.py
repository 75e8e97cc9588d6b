"""The job's own step and evaluation."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.speed.workload import Turn
from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.data.order import BatchSplit, dropout_keys
from squad_job.data.question_sets import DataPreparation
from squad_job.data.selection import select_examples
from squad_job.inference.answerer import Answerer
from squad_job.inference.caveats import finish_with_caveats
from squad_job.inference.evaluator import Evaluator
from squad_job.inference.fitness import load_fit_model
from squad_job.methods.base import Trainable
from squad_job.methods.choosing import load_methods
from squad_job.model.loading import load_weights
from squad_job.model.source import Source, open_source
from squad_job.runtime import devices
from squad_job.runtime.signals import Request
from squad_job.tasks.base import Batches, Task
from squad_job.tasks.choosing import task_class_of, with_model_defaults
from squad_job.tasks.extractive import Extractive
from squad_job.training.loader import RankBatch
from squad_job.training.planning import plan_learning
from squad_job.training.step import TrainStep


class OnTensorFlow:
    def gpu_peak_bytes(self) -> int:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] if devices.on_gpu() else 0


def _task_of(source: Source, config: Config) -> Task:
    return task_class_of(source)(source, with_model_defaults(config, source))


def plan_step(config: Config, ranks: int = 1, **of_execution: Any) -> tuple[TrainStep, Batches]:
    """As `train` does on the first of so many ranks."""
    cluster, split = devices.start(), BatchSplit(ranks, config.per_gpu_batch_size, 1)
    source = open_source(config, cluster)
    task = _task_of(source, config)
    questions = DataPreparation(lambda: select_examples(config, training=True, labels=task.labels), cluster)
    questions.start_tokenizing(task.windowing, config, task.training_windowing)
    execution = replace(task.execution(config, training=True), **of_execution)
    model = load_weights(source, cluster, seed=config.seed, stock=execution.batching == "padded")
    plan = plan_learning(task, Trainable(model, cluster), execution, split, questions, config)
    for method in load_methods(config, task, cluster):
        plan = method.applied_to(plan, model)
    plan.trainable.begin()
    return TrainStep(plan, config, execution, split, cluster), plan.batcher.over(questions.finish().train.windows)


class Training(OnTensorFlow):
    def __init__(self, config: Config, key: str | None = None, **of_execution: str) -> None:
        self._step, self._batcher = plan_step(config, **of_execution)
        self._updates = 0

    def lengths(self) -> np.ndarray:
        return np.array(self._batcher.windows.lengths)

    def prompts_and_targets(self, batches: np.ndarray) -> list[list[tuple[np.ndarray, ...]]]:
        return [[tuple(map(np.array, self._batcher.windows.prompt_and_target(n))) for n in each] for each in batches]

    def warm_up(self, turns: list[Turn]) -> None:
        self.train(turns[0])

    def train(self, turn: Turn) -> None:
        for chosen in turn.shuffled:
            keys = dropout_keys(self._updates, global_batch=len(chosen), seed=0)
            rank_batch = RankBatch.of(self._batcher, chosen, keys, [np.arange(len(chosen))])
            self._step(rank_batch, self._updates, 3e-5, Request(0))
            self._updates += 1
        self._step.requests()


class Evaluation(OnTensorFlow):
    def __init__(self, config: Config) -> None:
        self._config = config = replace(config, overwrite_cache=True, disable_tqdm=True)
        self._cluster = cluster = devices.start()
        source = open_source(config, cluster)
        self._task = task = Extractive(source, config)
        model = load_weights(source, cluster, seed=config.seed, stock=config.batching == "padded")
        self._evaluator = Evaluator.of(task, model, task.execution(config, training=False), cluster, config)

    def score(self, file: str) -> float:
        config = replace(self._config, validation_file=file)
        questions = DataPreparation(lambda: select_examples(config, training=False), self._cluster)
        questions.start_tokenizing(self._task.windowing, config)
        held_out = finish_with_caveats(questions, self._task, trained_on=set()).held_out
        return Answerer(self._task, self._evaluator, held_out, self._cluster).scores()["f1"]


class Writing(OnTensorFlow):
    def __init__(self, config: Config) -> None:
        source = open_source(config, cluster := devices.start())
        self._task = task = _task_of(source, config)
        model = load_fit_model(source, cluster, config)
        self._evaluator = Evaluator.of(task, model, task.execution(config, training=False), cluster, config)

    def write(self, examples: list[Example]) -> tuple[list[str], list[str]]:
        """The prompts, and the answers."""
        windows = self._task.windowing.make(examples)
        results = self._task.results(examples, windows, self._evaluator.run(windows).outputs)
        return results.prompts, [results.texts[example.id] for example in examples]


class Device(OnTensorFlow):
    def __init__(self) -> None:
        devices.start()

    def describe(self) -> tuple[str | None, str]:
        """The GPU's name, and what `--precision auto` trains in."""
        gpus = [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]
        return gpus[0].get("device_name") if gpus else None, devices.fastest_precision(training=True)
