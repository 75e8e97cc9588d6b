"""Runs a TensorFlow model on batches of windows, having compiled it first."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from squad_job.config.groups import RunnerSettings
from squad_job.data.windows import Batcher
from squad_job.errors import JobError
from squad_job.inference.runner import Runner, shows_bars
from squad_job.model.kernels.compiling import Compilations
from squad_job.model.kernels.execution import Execution
from squad_job.tasks.base import Inference, Outcome

# Tracing a stock model swaps its layers for the while, and runners for several window lengths share one model.
_TRACING = threading.Lock()


class TensorFlowRunner(Runner):
    def __init__(self, inference: Inference, execution: Execution, settings: RunnerSettings) -> None:
        # With a second thread, a device has its next batch while the first thread reads the last one's results.
        threads = 2 if execution.compiles_each_shape else execution.lanes
        batch_size, bar = settings.per_device_eval_batch_size, shows_bars(settings)
        super().__init__(inference, batch_size, precision=execution.precision, threads=threads, bar=bar)
        self._execution = execution
        self.compilations, self._has_traced = Compilations(xla=execution.uses_xla), False

    def trace(self, sample: Any) -> None:
        """Queues the evaluation graph for XLA to compile. All its batches are padded to one shape, so once will do."""
        if self._execution.compiles_each_shape and not self._has_traced:
            self._has_traced = True
            (batch,) = self.inference.batcher(sample, self._batch_size).one_of_each_shape()
            self.compilations.add(self.inference.validation_graph, *self._execution.stage(batch))

    def batcher_for(self, windows: Any, cpu_batch_tokens: float) -> Batcher:
        execution, batch_size = self._execution, self._batch_size
        if execution.compiles_each_shape:
            with _TRACING, self._explaining_memory():
                self.trace(windows)
                self.compilations.wait()
        if not (execution.on_gpu or execution.static_shapes):
            batch_size = int(min(batch_size, max(cpu_batch_tokens / int(windows.lengths.max(initial=1)), 1)))
        return self.inference.batcher(windows, batch_size)

    def run(self, batch: Any, *, answering: bool) -> Outcome:
        may_trace = self._execution.batching == "padded" and not self._execution.compiles_each_shape
        with _TRACING if may_trace else nullcontext(), self._explaining_memory():
            return super().run(batch, answering=answering)

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.ResourceExhaustedError:
            raise JobError(
                f"The device ran out of memory while evaluating {self._batch_size} windows at once. Run again with "
                f"--per_device_eval_batch_size {max(self._batch_size // 2, 1)}; the run and its scores stay the same."
            ) from None
