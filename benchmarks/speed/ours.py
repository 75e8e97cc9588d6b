"""The job's own step and evaluation."""

from dataclasses import replace

import tensorflow as tf

from benchmarks.speed.workload import Turn, window_cache
from squad_job import runtime
from squad_job.config import Config
from squad_job.data.selection import select_examples
from squad_job.training.feed import Share
from squad_job.training.learning import Learning
from squad_job.training.plan import BatchSplit
from squad_job.training.signals import Request
from squad_job.training.step import TrainStep
from squad_job.training.trainable import Trainable
from squad_job.training.workbench import Workbench


class OnTensorFlow:
    def gpu_peak_bytes(self) -> int:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] if runtime.on_gpu() else 0


class Training(OnTensorFlow):
    def __init__(self, config: Config, key: str) -> None:
        bench, size = Workbench(config), config.per_gpu_batch_size
        self._execution = bench.execution(training=True)
        self._batcher = bench.task.batcher(self._execution, window_cache(config).open(key), size)
        model = bench.load_model()
        learning = Learning(
            bench.task.objective(model, self._execution), self._batcher, Trainable(model, bench.cluster)
        )
        self._step = TrainStep(learning, config, self._execution, BatchSplit(1, size, 1), bench.cluster)
        self._updates = 0

    def warm_up(self, turns: list[Turn]) -> None:
        for turn in turns if self._execution.compiles_each_shape else turns[:1]:
            self.train(turn)

    def train(self, turn: Turn) -> None:
        for chosen in turn.shuffled:
            self._step(Share.of(self._batcher, chosen, [chosen]), self._updates, 3e-5, Request(0))
            self._updates += 1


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
