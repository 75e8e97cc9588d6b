"""Runs a TensorFlow model over a set's windows, having compiled it first."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from squad_job.config.groups import EvaluatorSettings
from squad_job.errors import JobError
from squad_job.inference.runner import Runner, shows_bars
from squad_job.model.kernels.compiling import Compilations
from squad_job.model.kernels.execution import Execution
from squad_job.model.weights import Model
from squad_job.runtime.cluster import Cluster
from squad_job.tasks.base import Inference, Task

# Tracing a stock model swaps its layers for the while, and evaluators for several window lengths share one model.
_TRACING = threading.Lock()


class Evaluator(Runner):
    def __init__(
        self, inference: Inference, execution: Execution, cluster: Cluster, batch_size: int, *, bar: bool
    ) -> None:
        # With a second thread, a device has its next batch while the first thread reads the last one's results.
        threads = 2 if execution.compiles_each_shape else execution.lanes
        super().__init__(inference, cluster, batch_size, precision=execution.precision, threads=threads, bar=bar)
        self._execution = execution
        self.compilations, self._has_traced = Compilations(xla=execution.uses_xla), False

    @classmethod
    def of(
        cls, task: Task, model: Model, execution: Execution, cluster: Cluster, settings: EvaluatorSettings
    ) -> "Evaluator":
        inference, bar = task.inference(model, execution), shows_bars(settings)
        return cls(inference, execution, cluster, settings.per_device_eval_batch_size, bar=bar)

    def trace(self, sample: Any) -> None:
        """Adds the one shape that XLA needs to the compilations."""
        if self._execution.compiles_each_shape and not self._has_traced:
            self._has_traced = True
            (batch,) = self._inference.batcher(sample, self._batch_size).one_of_each_shape()
            self.compilations.add(self._inference.validation_graph, *self._execution.stage(batch))

    def _batch_size_for(self, windows: Any) -> int:
        if self._execution.on_gpu or self._execution.static_shapes:
            return self._batch_size
        return int(min(self._batch_size, max(self.pace.cpu_batch_tokens / int(windows.lengths.max(initial=1)), 1)))

    def _get_ready(self, windows: Any) -> None:
        if self._execution.compiles_each_shape:
            with _TRACING:
                self.trace(windows)
                self._attempt(self.compilations.wait)

    def _attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        may_trace = self._execution.batching == "padded" and not self._execution.compiles_each_shape
        try:
            with _TRACING if may_trace else nullcontext():
                return work(*arguments)
        except tf.errors.ResourceExhaustedError:
            raise JobError(
                f"The device ran out of memory while evaluating {self._batch_size} windows at once. Run again with "
                f"--per_device_eval_batch_size {max(self._batch_size // 2, 1)}; the run and its scores stay the same."
            ) from None
