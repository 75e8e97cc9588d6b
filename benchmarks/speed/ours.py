"""The job's own step and evaluation."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.speed.workload import Turn
from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.data.order import BatchSplit, dropout_keys
from squad_job.data.question_sets import Questions, QuestionSets
from squad_job.data.selection import select_examples
from squad_job.data.windows import Batcher
from squad_job.distributed import joining
from squad_job.inference.answering import decode_set
from squad_job.inference.caveats import with_caveats
from squad_job.inference.run_windows import run_windows
from squad_job.inference.tf_runner import TensorFlowRunner
from squad_job.inference.weights import load_to_answer, load_weights
from squad_job.methods.base import load_methods
from squad_job.model.source import Source, open_source
from squad_job.model.weights import Model
from squad_job.resolving import with_model_defaults
from squad_job.runtime import devices
from squad_job.runtime.signals import Request
from squad_job.tasks.base import Task, task_class_of
from squad_job.tasks.extractive.task import Extractive
from squad_job.training.building import plan_learning, sample_size
from squad_job.training.loader import RankBatch
from squad_job.training.step import TrainStep


class OnTensorFlow:
    def gpu_peak_bytes(self) -> int:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] if devices.on_gpu() else 0


def _task_of(source: Source, config: Config) -> Task:
    return task_class_of(source)(source, with_model_defaults(config, source))


def _tokenizing(task: Task, config: Config, *, training: bool) -> Questions:
    selection = select_examples(config, training=training, labels=task.labels)
    questions = Questions(
        lambda: selection, QuestionSets.of(selection), config, task.windowing, task.training_windowing
    )
    questions.start_tokenizing()
    return questions


def _runner(task: Task, model: Model, config: Config) -> TensorFlowRunner:
    execution = task.execution(config, training=False)
    return TensorFlowRunner(task.inference(model, execution), execution, config)


def plan_step(config: Config, ranks: int = 1, **of_execution: Any) -> tuple[TrainStep, Batcher]:
    """Builds the step as `train` does on the first of so many ranks."""
    joining.start()
    source, split = open_source(config), BatchSplit(ranks, config.per_gpu_batch_size, 1)
    task = _task_of(source, config)
    questions = _tokenizing(task, config, training=True)
    execution = replace(task.execution(config, training=True), **of_execution)
    model = load_weights(source, seed=config.seed, stock=execution.batching == "padded")
    sample = questions.sample(sample_size(execution))
    plan = plan_learning(task, load_methods(config, task), model, execution, split, sample, config)
    plan.trainable.begin()
    return TrainStep(plan, config, execution, split), plan.batcher.over(questions.open(questions.wait()).train.windows)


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
        joining.start()
        source = open_source(config)
        self._task = Extractive(source, config)
        model = load_weights(source, seed=config.seed, stock=config.batching == "padded")
        self._runner = _runner(self._task, model, config)

    def score(self, file: str) -> float:
        questions = _tokenizing(self._task, replace(self._config, validation_file=file), training=False)
        (held_out,) = with_caveats(questions.open(questions.wait()), self._task, trained_on=set()).held_out
        return decode_set(self._task, held_out, run_windows(self._runner, held_out.windows).outputs).scores["f1"]


class Writing(OnTensorFlow):
    def __init__(self, config: Config) -> None:
        joining.start()
        source = open_source(config)
        self._task = _task_of(source, config)
        self._runner = _runner(self._task, load_to_answer(source, config), config)

    def write(self, examples: list[Example]) -> tuple[list[str], list[str]]:
        """The prompts, and the answers."""
        windows = self._task.windowing.make(examples)
        results = self._task.results(examples, windows, run_windows(self._runner, windows).outputs)
        return results.prompts, [results.texts[example.id] for example in examples]


class Device(OnTensorFlow):
    def __init__(self) -> None:
        joining.start()

    def describe(self) -> tuple[str | None, str]:
        """The GPU's name, and what `--precision auto` trains in."""
        gpus = [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]
        return gpus[0].get("device_name") if gpus else None, devices.fastest_precision(training=True)
