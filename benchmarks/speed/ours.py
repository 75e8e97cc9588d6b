"""The job's own step and evaluation."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from benchmarks.speed.workload import Turn
from squad_job import runtime
from squad_job.config import Config
from squad_job.data.order import dropout_keys
from squad_job.data.selection import select_examples
from squad_job.training.feed import Share
from squad_job.training.plan import BatchSplit
from squad_job.training.preparation import plan_learning
from squad_job.training.signals import Request
from squad_job.training.step import TrainStep
from squad_job.training.task import Batches
from squad_job.training.workbench import Workbench


class OnTensorFlow:
    def gpu_peak_bytes(self) -> int:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] if runtime.on_gpu() else 0


def plan_step(bench: Workbench) -> tuple[TrainStep, Batches]:
    """As `train` does on one rank."""
    config, execution = bench.config, bench.execution(training=True)
    split = BatchSplit(1, config.per_gpu_batch_size, 1)
    preparation = bench.begin_preparing(lambda: bench.select(training=True))
    learning = plan_learning(bench, execution, split, preparation, [])
    windows = preparation.finish().train.windows
    return TrainStep(learning, config, execution, split, bench.cluster), learning.batcher.over(windows)


class Training(OnTensorFlow):
    def __init__(self, config: Config, key: str) -> None:
        self._step, self._batcher = plan_step(Workbench(config))
        self._updates = 0

    def warm_up(self, turns: list[Turn]) -> None:
        self.train(turns[0])

    def train(self, turn: Turn) -> None:
        for chosen in turn.shuffled:
            keys = dropout_keys(self._updates, global_batch=len(chosen), seed=0)
            self._step(Share.of(self._batcher, chosen, keys, [np.arange(len(chosen))]), self._updates, 3e-5, Request(0))
            self._updates += 1
        self._step.requests()


class Evaluation(OnTensorFlow):
    def __init__(self, config: Config) -> None:
        self._bench = Workbench(replace(config, overwrite_cache=True, disable_tqdm=True))
        self._evaluator = self._bench.evaluator(self._bench.execution(training=False))

    def score(self, file: str) -> float:
        config = replace(self._bench.config, validation_file=file)
        (held_out,) = self._bench.prepare(lambda: select_examples(config, training=False)).held_out
        forward_pass = self._evaluator.run(held_out.windows)
        return self._bench.results(held_out.examples, held_out.windows, forward_pass).scores["f1"]


class Device(OnTensorFlow):
    def __init__(self) -> None:
        runtime.start()

    def describe(self) -> tuple[str | None, str]:
        """The GPU's name, and what `--precision auto` trains in."""
        gpus = [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]
        return gpus[0].get("device_name") if gpus else None, runtime.fastest_precision(training=True)
