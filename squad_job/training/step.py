"""One optimizer update: scale, gradients, make dense, accumulate, allreduce, unscale, check, clip, apply."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from squad_job import watchdog
from squad_job.cluster import Cluster
from squad_job.config import Config
from squad_job.errors import JobError
from squad_job.model.dropout import dropout_key
from squad_job.model.weights import Weight
from squad_job.training.execution import Execution
from squad_job.training.feed import Share
from squad_job.training.learning import Learning
from squad_job.training.loss_scale import LossScale
from squad_job.training.optimizer import make_optimizer, restarter
from squad_job.training.plan import BatchSplit
from squad_job.training.signals import Request
from squad_job.training.totals import LEADING, means

NON_FINITE_LIMIT = 10  # skipped updates in a row, not counting overflows that a lower loss scale can cure
_REQUEST_BITS = np.array([request.value for request in Request], np.int32)
_KEY_SPEC = tf.TensorSpec([2], tf.int32)
_SCALAR = tf.TensorSpec([], tf.float32)
Lanes = Sequence[tuple[Any, tf.Tensor]]  # batches, each with its dropout key


class _Graphs(NamedTuple):
    lane_sums: Callable[..., Any]
    accumulate: Callable[..., Any]
    update: Callable[..., Any]


class TrainStep:
    def __init__(
        self,
        learning: Learning,
        config: Config,
        execution: Execution,
        split: BatchSplit,
        cluster: Cluster,
        own_optimizer: Any = None,
    ) -> None:
        self._objective, self._trainable = learning.objective, learning.trainable
        self._split = split
        self._execution = execution
        self._cluster = cluster
        self._seed, self._dropout, self._max_norm = config.seed, config.dropout, config.max_grad_norm
        self._variables = [weight.variable for weight in self._trainable.weights]
        self._optimizer = make_optimizer(self._trainable.weights, config, own_optimizer)
        self._restart_optimizer = restarter(self._optimizer.state()) if self._trainable.has_phases else None
        self._compressed = config.fp16_allreduce
        self._loss_scale = LossScale(dynamic=execution.precision == "fp16" or self._compressed)
        # Over all ranks, since the last reading.
        self._totals = _zeros([LEADING + len(self._objective.metric_names)], tf.float64)
        self._grad_norm = _zeros([])
        self._failures = _zeros([], tf.int64)
        shapes = [variable.shape for variable in (self._totals, *self._variables)]
        self._accumulators = [_zeros(shape) for shape in shapes] if split.accumulation > 1 else []
        self._apply = execution.compiled(self._clip_and_apply)
        self._graphs = cache(self._graphs_of)
        self._phase = 0

    def __call__(self, share: Share, update: int, rate: float, requests: Request) -> Request:
        """Applies update number `update`, and returns what any rank asked for: the one scalar read from the device."""
        keys = (dropout_key(self._seed, update, self._cluster.rank, number) for number in itertools.count())
        *earlier, last = [[(batch, next(keys)) for batch in lanes] for lanes in share.passes]
        asked, terms = (_REQUEST_BITS & int(requests) > 0).astype(np.float32), np.float32(share.global_loss_terms)
        self._phase = self._trainable.phase(update)
        if self._trainable.enter(update) and self._restart_optimizer:
            self._restart_optimizer()
        graphs = self._graphs(self._phase)
        with self._explaining_memory(update):
            for lanes in earlier:
                graphs.accumulate(lanes, terms)
                watchdog.progress()
            with watchdog.waiting_for_ranks():
                requests = Request(int(graphs.update(last, terms, np.float32(rate), asked)))
            self._trainable.update_model()
        return requests

    def compile_for(self, batches: Sequence[Any], update: int) -> None:
        """All ranks wait for any that meets a new shape. Compiling them all at once, they wait only once."""
        lane_sums = self._graphs(self._trainable.phase(update)).lane_sums
        run = self._execution.traced(lambda *inputs: lane_sums(*inputs)[0], [self._objective.spec, _KEY_SPEC, _SCALAR])
        with self._explaining_memory(update):
            for batch in batches:
                run(batch, dropout_key(0, 0, 0, 0), np.float32(1))
                watchdog.progress()

    def _graphs_of(self, phase: int) -> _Graphs:
        execution, sources = self._execution, self._trainable.sources(phase)

        def totals_and_gradients(batch: Any, key: tf.Tensor, terms: tf.Tensor) -> list[Any]:  # Profiles show its name.
            return self._totals_and_gradients(sources, batch, key, terms)

        lane_sums = execution.for_each_lane(totals_and_gradients)
        inputs = [[(self._objective.spec, _KEY_SPEC)] * min(execution.lanes, self._split.batch_size), _SCALAR]

        def sums(lanes: Lanes, terms: tf.Tensor) -> list[tf.Tensor]:
            totals, *gradients = zip(*(lane_sums(batch, key, terms) for batch, key in lanes), strict=True)
            return [tf.add_n(totals), *map(_dense_sum, gradients, self._variables)]

        return _Graphs(
            lane_sums,
            execution.traced(lambda lanes, terms: self._accumulate_pass(sums(lanes, terms)), inputs),
            execution.traced(
                lambda lanes, terms, rate, asked: self._last_pass(sums(lanes, terms), rate, asked),
                [*inputs, _SCALAR, tf.TensorSpec([len(Request)], tf.float32)],
            ),
        )

    @contextmanager
    def _explaining_memory(self, update: int) -> Iterator[None]:
        try:
            yield
        except (tf.errors.ResourceExhaustedError, MemoryError):
            advice = self._split.out_of_memory_advice()
            raise JobError(f"The device ran out of memory at step {update + 1}. {advice}") from None

    def take_metrics(self) -> tuple[dict[str, float], float]:
        """The tags since the last call, and the number of terms in their loss. Skipped updates have no norm."""
        totals = self._totals.numpy()
        self._totals.assign(np.zeros_like(totals))
        tags = means(totals, self._objective.metric_names, "train")
        tags |= {"grad_norm": float(self._grad_norm), "loss_scale": float(self._loss_scale.value)}
        return {name: value for name, value in tags.items() if math.isfinite(value)}, float(totals[1])

    def graph(self) -> Any:
        """None if the step runs eagerly."""
        traced = getattr(self._graphs(self._phase).update, "get_concrete_function", None)
        return traced().graph.as_graph_def() if traced else None

    def state(self) -> list[Weight]:
        """All that a checkpoint needs beside the model."""
        own = {"step.totals": self._totals, "step.grad_norm": self._grad_norm, "step.failures": self._failures}
        return [*self._optimizer.state(), *self._loss_scale.state(), *(Weight.plain(*item) for item in own.items())]

    def _totals_and_gradients(self, sources: list[tf.Variable], batch: Any, key: tf.Tensor, terms: tf.Tensor) -> list:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            measured = self._objective(batch, self._execution.dropout(key, self._dropout))
            loss = measured.loss_sum * (self._loss_scale.value / terms)
        gradients = tape.gradient(loss, sources, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        gradients = self._trainable.gradients(gradients)
        # With an unused output, such as a sparse gradient's shape, TensorFlow would optimise this once for each lane.
        return [measured.totals, *((g.values, g.indices) if isinstance(g, tf.IndexedSlices) else g for g in gradients)]

    def _accumulate_pass(self, sums: list[tf.Tensor]) -> None:
        for accumulator, value in zip(self._accumulators, sums, strict=True):
            accumulator.assign_add(value)

    def _last_pass(self, sums: list[tf.Tensor], rate: tf.Tensor, asked: tf.Tensor) -> tf.Tensor:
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
