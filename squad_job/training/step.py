"""One optimizer update: scale, gradients, make dense, accumulate, allreduce, unscale, check, clip, apply."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job import watchdog
from squad_job.cluster import Cluster
from squad_job.config import Config
from squad_job.data.batches import Batch
from squad_job.errors import JobError
from squad_job.model.dropout import dropout_key
from squad_job.model.forward import BATCH_SPEC
from squad_job.model.weights import Weight, named_weights
from squad_job.training import span_metrics
from squad_job.training.execution import Execution
from squad_job.training.loss_scale import LossScale
from squad_job.training.optimizer import make_optimizer
from squad_job.training.parts import Parts
from squad_job.training.plan import BatchSplit
from squad_job.training.signals import Request

NON_FINITE_LIMIT = 10  # skipped updates in a row, not counting overflows that a lower loss scale can cure
_REQUEST_BITS = np.array([request.value for request in Request], np.int32)
_KEY_SPEC = tf.TensorSpec([2], tf.int32)
Lanes = Sequence[tuple[Batch, tf.Tensor]]  # each with its dropout key


class TrainStep:
    def __init__(
        self, model: Any, config: Config, execution: Execution, split: BatchSplit, cluster: Cluster, parts: Parts
    ) -> None:
        self._split = split
        self._execution = execution
        self._cluster = cluster
        self._seed, self._dropout, self._max_norm = config.seed, config.dropout, config.max_grad_norm
        self._forward = execution.forward(model, gradients=True)
        trainable = {variable.ref() for variable in model.trainable_variables}
        weights = [weight for weight in named_weights(model) if weight.variable.ref() in trainable]
        self._variables = [weight.variable for weight in weights]
        self._optimizer = make_optimizer(weights, config, parts.optimizer)
        self._loss = span_metrics.loss_from(parts.compute_loss)
        self._compressed = config.fp16_allreduce
        self._loss_scale = LossScale(dynamic=execution.precision == "fp16" or self._compressed)
        self._totals = _zeros([span_metrics.TOTALS], tf.float64)  # over all ranks, since the last reading
        self._grad_norm = _zeros([])
        self._failures = _zeros([], tf.int64)
        shapes = [[span_metrics.TOTALS], *(variable.shape for variable in self._variables)]
        self._accumulators = [_zeros(shape) for shape in shapes] if split.accumulation > 1 else []

        self._lane_sums = execution.for_each_lane(self._totals_and_gradients)
        self._apply = execution.compiled(self._clip_and_apply)
        lanes = [(BATCH_SPEC, _KEY_SPEC)] * min(execution.lanes, split.batch_size)
        self._accumulate = execution.traced(self._accumulate_pass, [lanes])
        self._update = execution.traced(
            self._last_pass, [lanes, tf.TensorSpec([], tf.float32), tf.TensorSpec([len(Request)], tf.float32)]
        )

    def __call__(self, passes: Sequence[Sequence[Batch]], update: int, rate: float, requests: Request) -> Request:
        """Applies update number `update`, and returns what any rank asked for: the one scalar read from the device."""
        keys = (dropout_key(self._seed, update, self._cluster.rank, number) for number in itertools.count())
        *earlier, last = [[(batch, next(keys)) for batch in lanes] for lanes in passes]
        asked = (_REQUEST_BITS & int(requests) > 0).astype(np.float32)
        with self._explaining_memory(update):
            for lanes in earlier:
                self._accumulate(lanes)
                watchdog.progress()
            with watchdog.waiting_for_ranks():
                return Request(int(self._update(last, np.float32(rate), asked)))

    def compile_for(self, batches: Sequence[Batch]) -> None:
        """All ranks wait for any that meets a new shape. Compiling them all at once, they wait only once."""
        run = self._execution.traced(lambda batch, key: self._lane_sums(batch, key)[0], [BATCH_SPEC, _KEY_SPEC])
        with self._explaining_memory(0):
            for batch in batches:
                run(batch, dropout_key(0, 0, 0, 0))
                watchdog.progress()

    @contextmanager
    def _explaining_memory(self, update: int) -> Iterator[None]:
        try:
            yield
        except (tf.errors.ResourceExhaustedError, MemoryError):
            advice = self._split.out_of_memory_advice()
            raise JobError(f"The device ran out of memory at step {update + 1}. {advice}") from None

    def take_metrics(self) -> tuple[dict[str, float], float]:
        """The tags since the last call, and the number of windows behind them. Skipped updates have no norm."""
        totals = self._totals.numpy()
        self._totals.assign(np.zeros_like(totals))
        tags = span_metrics.means(totals, "train")
        tags |= {"grad_norm": float(self._grad_norm), "loss_scale": float(self._loss_scale.value)}
        return {name: value for name, value in tags.items() if math.isfinite(value)}, float(totals[-1])

    def graph(self) -> Any:
        """None if the step runs eagerly."""
        traced = getattr(self._update, "get_concrete_function", None)
        return traced().graph.as_graph_def() if traced else None

    def state(self) -> list[Weight]:
        """All that a checkpoint needs beside the model."""
        own = {"step.totals": self._totals, "step.grad_norm": self._grad_norm, "step.failures": self._failures}
        return [*self._optimizer.state(), *self._loss_scale.state(), *(Weight.plain(*item) for item in own.items())]

    def _totals_and_gradients(self, batch: Batch, key: tf.Tensor) -> list[Any]:
        with tf.GradientTape() as tape:
            logits = self._forward(batch, self._execution.dropout(key, self._dropout))
            losses = self._loss(logits, batch)
            loss = tf.reduce_sum(losses) * (self._loss_scale.value / self._split.global_batch)
        gradients = tape.gradient(loss, self._variables, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        # With an unused output, such as a sparse gradient's shape, TensorFlow would optimise this once for each lane.
        parts = [(g.values, g.indices) if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        return [span_metrics.span_totals(logits, losses, batch), *parts]

    def _sums(self, lanes: Lanes) -> list[tf.Tensor]:
        totals, *gradients = zip(*(self._lane_sums(batch, key) for batch, key in lanes), strict=True)
        return [tf.add_n(totals), *map(_dense_sum, gradients, self._variables)]

    def _accumulate_pass(self, lanes: Lanes) -> None:
        for accumulator, value in zip(self._accumulators, self._sums(lanes), strict=True):
            accumulator.assign_add(value)

    def _last_pass(self, lanes: Lanes, rate: tf.Tensor, asked: tf.Tensor) -> tf.Tensor:
        sums = self._sums(lanes)
        for number, accumulator in enumerate(self._accumulators):
            sums[number] += accumulator
            accumulator.assign(tf.zeros(accumulator.shape))
        asked, totals = self._cluster.sum([asked, sums[0]])
        # The last layers' gradients are ready first, so their buckets travel while the others are computed.
        gradients = self._cluster.sum(sums[:0:-1], compressed=self._compressed, after=[totals])[::-1]

        # Unscaled after the allreduce, so that all ranks see the same overflow.
        scale = self._loss_scale.value.read_value()
        norm = tf.linalg.global_norm(gradients) / scale
        loss_is_finite = tf.math.is_finite(totals[0])
        finite = loss_is_finite & tf.math.is_finite(norm)
        tf.cond(finite, lambda: self._apply(gradients, scale, norm, rate), lambda: None)

        self._loss_scale.update(finite)
        self._grad_norm.assign(norm)
        self._totals.assign_add(tf.cast(tf.where(loss_is_finite, totals, 0.0), tf.float64))
        curable = loss_is_finite & (scale > 1)
        failures = self._failures.assign(tf.where(finite | curable, tf.zeros([], tf.int64), self._failures + 1))
        give_up = tf.where(failures >= NON_FINITE_LIMIT, Request.GIVE_UP.value, 0)
        return tf.reduce_sum(tf.where(asked > 0, _REQUEST_BITS, 0)) + give_up

    def _clip_and_apply(self, gradients: list[tf.Tensor], scale: tf.Tensor, norm: tf.Tensor, rate: tf.Tensor) -> None:
        factor = (self._max_norm / tf.maximum(norm, self._max_norm) if self._max_norm else 1.0) / scale
        self._optimizer.apply([gradient * factor for gradient in gradients], rate)


def _dense_sum(parts: Sequence[Any], variable: tf.Variable) -> tf.Tensor:
    """An embedding's gradient is sparse, with repeated rows that clipping, decay and Horovod all mishandle."""
    if isinstance(parts[0], tuple):
        rows, indices = (tf.concat(pieces, 0) for pieces in zip(*parts, strict=True))
        parts = [tf.math.unsorted_segment_sum(rows, indices, variable.shape[0])]
    return tf.ensure_shape(tf.add_n(parts), variable.shape)


def _zeros(shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)
