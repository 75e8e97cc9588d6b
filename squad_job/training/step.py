"""Makes one optimizer update: a program for the gradients, their allreduce, and a program that applies them.

A rank runs its share of an update as micro-batches, one after another. On a CPU, each is cut into lanes, which run side
by side on different cores. A micro-batch gives its metrics and gradients as a few long vectors: see `sums.py`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.config.groups import StepSettings
from squad_job.data.order import BatchSplit, dropout_keys
from squad_job.distributed.cluster import Cluster
from squad_job.errors import JobError
from squad_job.methods.base import LearningPlan
from squad_job.model.kernels.compiling import Compilations, Graph, Program
from squad_job.model.kernels.dropout import KEYS_SPEC
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.operands import to_fp32
from squad_job.model.kernels.parts import ProgramInParts
from squad_job.model.kernels.transfer import scalar_reader
from squad_job.model.layers import depths_of
from squad_job.model.weights import Weight
from squad_job.runtime import watchdog
from squad_job.runtime.launch import is_elastic_launch
from squad_job.runtime.signals import Request
from squad_job.tasks.base import LEADING, means
from squad_job.training.loader import RankBatch
from squad_job.training.optimizer import LossScale, is_scaled, make_optimizer, restarter, zeros
from squad_job.training.sums import SumsLayout

NON_FINITE_LIMIT = 10  # skipped updates in a row, not counting overflows that a lower loss scale can cure
_NO_REQUESTS = Request(0)
_REQUEST_BITS = np.array([request.value for request in Request], np.int64)
# The controls are the learning rate, then a 1 for each request. They go to the device with the batch, and on to the
# other ranks and the second program with the gradients, so they need no copy or collective of their own.
_CONTROL_COUNT = 1 + len(Request)
_ZERO_CONTROLS = np.zeros(_CONTROL_COUNT, np.float32)
Lanes = Sequence[tuple[Any, tf.Tensor]]  # batches, each with its dropout keys
_StagedMicroBatch = tuple[int, tuple[Any, ...]]  # its number of lanes, and its program's arguments


@dataclass(frozen=True)
class _StagedUpdate:
    rate: float
    requests: Request
    micro_batches: list[_StagedMicroBatch]


class _Allreduce:
    """Sums an update's vectors over a cluster, sending each as soon as the backward pass has made it."""

    def __init__(self, layout: SumsLayout, execution: Execution, cluster: Cluster, *, in_fp16: bool) -> None:
        def start(number: int, vector: tf.Tensor) -> tf.Tensor:
            return cluster.start_sum(tf.cast(vector, tf.float16) if in_fp16 else vector, number)

        def finish(vector: tf.Tensor) -> tf.Tensor:
            if not in_fp16:
                return cluster.sum(vector)
            gradients = cluster.sum(tf.cast(vector[layout.metrics_size :], tf.float16))
            return tf.concat([cluster.sum(vector[: layout.metrics_size], "exact_sum"), to_fp32(gradients)], 0)

        # The backward pass makes the first vector last. Once the device has waited for its sum, all have ended.
        sends: list[Callable[..., tf.Tensor]] = [finish, *(partial(start, n) for n in range(1, len(layout.specs)))]
        self._sends = [execution.traced(send, [spec]) for send, spec in zip(sends, layout.specs, strict=True)]
        self._cluster = cluster

    def __call__(self, last_first: Iterable[tf.Tensor]) -> list[tf.Tensor]:
        """Takes the vectors from the last to the first, and returns their sums in the layout's order."""
        sums = []
        for send, vector in zip(reversed(self._sends), last_first, strict=True):
            if self._cluster.size > 1:
                with watchdog.waiting_for_ranks():
                    vector = send(vector)
            sums.append(vector)
        if self._cluster.is_elastic:  # Any other job ends with a lost rank, so it checks only before a save.
            self._cluster.confirm_collectives()
        return [to_fp32(each) for each in reversed(sums)]


class TrainStep:
    """Holds the optimizer and the traced programs. It acts as one rank alone until `use_cluster` is called."""

    def __init__(
        self,
        plan: LearningPlan,
        settings: StepSettings,
        execution: Execution,
        split: BatchSplit,
        own_optimizer: Any = None,
    ) -> None:
        self._objective, self.trainable = plan.objective, plan.trainable
        self.trainable.hold_weights(execution.kernels.dtype)
        self.sample_batcher = plan.batcher  # which has only the windows that the shapes were chosen from
        self._shapes = plan.batcher.one_of_each_shape()
        self.split, self.execution, self._is_rank_zero = split, execution, True
        self._dropout, self._max_norm, self._seed = settings.dropout, settings.max_grad_norm, settings.seed
        depths = depths_of(self.trainable.weights, self.trainable.model)
        self._optimizer = make_optimizer(self.trainable.weights, depths, settings, execution, own_optimizer)
        self._restart_optimizer = restarter(self._optimizer.variables()) if self.trainable.has_phases else None
        self.loss_scale = LossScale(dynamic=is_scaled(execution.precision, vars(settings)))
        # The sums of the loss and the metrics over all ranks, since the last `take_metrics`.
        self._totals = zeros([LEADING + len(self._objective.metric_names)], tf.float64)
        self._grad_norm = zeros([])
        self._failures = zeros([], tf.int64)  # skipped updates in a row, which count towards NON_FINITE_LIMIT
        # An elastic job waits for each allreduce on the host, so nothing could overlap one.
        self._overlaps = execution.can_overlap and split.ranks > 1 and not is_elastic_launch()
        metric_count = _CONTROL_COUNT + self._totals.shape[0]
        shapes = [weight.variable.shape for weight in self.trainable.weights]
        layout = SumsLayout(metric_count, shapes, compiled=execution.compiles_each_shape, overlapped=self._overlaps)
        self.layout = layout
        self.gradients_program = cache(self._gradients_program)
        self.update_program = execution.program(self._check_and_apply, "update", [layout.specs, layout.piece_specs])
        self._allreduce_over = partial(_Allreduce, layout, execution, in_fp16=settings.fp16_allreduce)
        self._allreduce = self._allreduce_over(Cluster())
        self.compilations = Compilations(xla=execution.uses_xla)
        self._phase, self._compiled_phases = 0, set[int]()
        self._read_requests = scalar_reader(tf.int64)
        self._request_readers = ThreadPoolExecutor(execution.steps_ahead + 1, "requests")
        self._unread: deque[Future[int]] = deque()  # for each update in flight, the request bits that it returns

    def __call__(self, rank_batch: RankBatch, update: int, rate: float, requests: Request) -> Request:
        """Starts an optimizer update. Returns any rank's `Request`s (save, stop...) from updates that have ended."""
        if self.trainable.enter(update) and self._restart_optimizer:
            self._restart_optimizer()
        self._phase = self.trainable.phase(update)
        staged = rank_batch.staged
        if not staged or (staged.rate, staged.requests) != (rate, requests):
            staged = self.stage(rank_batch, update, rate, requests).staged
        with self._explaining_memory(update):
            if self._phase not in self._compiled_phases:
                self._trace_gradients(self._phase)
                self.compilations.wait()
            sums = self._allreduce(self._accumulate(staged.micro_batches))
            request_bits = self.update_program(sums, self.layout.pieces(sums))
            # A read waits for all that was queued before it began, so each has a thread that begins it at once.
            self._unread.append(self._request_readers.submit(self._read_requests, request_bits))
            self.trainable.update_model()
        return self.requests(still_running=self.execution.steps_ahead)

    def stage(self, rank_batch: RankBatch, update: int, rate: float, requests: Request = _NO_REQUESTS) -> RankBatch:
        """Sends an update's inputs to the device, in one copy for each micro-batch. Any thread may call it."""
        loss_terms = np.float32(rank_batch.global_loss_terms)
        controls = np.array([rate * self._is_rank_zero, *(_REQUEST_BITS & int(requests) > 0)], np.float32)
        # The dropout key for tensors that all windows share. No window has it, as no run's seed is negative.
        (key,) = dropout_keys(update, global_batch=1, seed=-1 - self._seed)
        with self._explaining_memory(update):
            first, *later = rank_batch.micro_batches or [[]]  # A rank with no windows still has controls.
            staged = [self._to_device(first, loss_terms, controls, key)]
            staged += [self._to_device(lanes, loss_terms, _ZERO_CONTROLS, key) for lanes in later]
        return replace(rank_batch, staged=_StagedUpdate(rate, requests, staged))

    def requests(self, *, still_running: int = 0) -> Request:
        """Waits for all but the last `still_running` updates, and returns any rank's `Request`s in them."""
        asked = 0
        with watchdog.waiting_for_ranks():
            while len(self._unread) > still_running:
                asked |= self._unread.popleft().result()
        return Request(asked)

    def trace(self, update: int) -> None:
        """Traces the programs that `update` may need, and queues their compilation, which will change no variable."""
        self._phase = self.trainable.phase(update)
        self._trace_gradients(self._phase)
        counters = [weight.variable for weight in self._counters()]
        values = [counter.numpy() for counter in counters]

        def restore_counters() -> None:
            for counter, value in zip(counters, values, strict=True):
                counter.assign(value)

        # A program is compiled by running it. With a loss of NaN the update is skipped, and only counters change.
        skipped = self.layout.without_gradients(tf.constant([*_ZERO_CONTROLS, math.nan], tf.float32))
        self.compilations.add(self.update_program, skipped, self.layout.pieces(skipped), then=restore_counters)

    def use_cluster(self, cluster: Cluster, split: BatchSplit, update: int, total_steps: int) -> None:
        """Sums gradients over this cluster from now on. If the micro-batch size changes, the shapes are chosen anew."""
        self._allreduce, self._is_rank_zero = self._allreduce_over(cluster), cluster.is_rank_zero
        before, self.split = self.split, split
        if split.batch_size != before.batch_size:
            grids = self.execution.training_grids(self.sample_batcher.windows.lengths, split, total_steps - update)
            self.sample_batcher = self.sample_batcher.resized(split.batch_size, grids)
            self._shapes = self.sample_batcher.one_of_each_shape()
            if grids:
                self._compiled_phases.clear()
                self._trace_gradients(self.trainable.phase(update))
                self.wait_until_compiled(update)

    def wait_until_compiled(self, update: int) -> None:
        with self._explaining_memory(update):
            self.compilations.wait()

    def gives_finite_loss(self) -> bool:
        """Tries one window on this rank alone, as weights that have blown up are often still finite themselves."""
        *_, first_vector = self._run_micro_batch(*self._to_device(*self.example_inputs()[-1]))
        return math.isfinite(first_vector[_CONTROL_COUNT])  # the loss, which follows the rate and the request flags

    def example_inputs(self) -> list[tuple[Any, ...]]:
        """Returns a sample micro-batch of each shape: (lanes, loss terms, rate and request flags, dropout key)."""
        lanes = min(self.execution.lanes, self.split.batch_size)
        keyed = ((batch, np.zeros((len(batch.lengths), 2), np.uint32)) for batch in self._shapes)
        return [([lane] * lanes, np.float32(1), _ZERO_CONTROLS, np.zeros(2, np.uint32)) for lane in keyed]

    def _to_device(self, lanes: Lanes, *others: Any) -> _StagedMicroBatch:
        return len(lanes), self.execution.stage(lanes, *others)

    @contextmanager
    def _explaining_memory(self, update: int) -> Iterator[None]:
        """Turns running out of memory into an error that says which flags to change."""
        try:
            yield
        except (tf.errors.ResourceExhaustedError, MemoryError):
            advice = self.split.out_of_memory_advice()
            if self.execution.batching != "padded" and not self.execution.checkpointing:
                advice += " --gradient_checkpointing saves memory too, and keeps the run the same."
            raise JobError(f"The device ran out of memory at step {update + 1}. {advice}") from None

    def take_metrics(self) -> tuple[dict[str, float], float]:
        """Returns the finite metrics since the last call, and the number of terms that their loss is the mean of."""
        totals = self._totals.numpy()
        self._totals.assign(np.zeros_like(totals))
        tags = means(totals, self._objective.metric_names, "train")
        tags |= {"grad_norm": float(self._grad_norm), "loss_scale": float(self.loss_scale.value)}
        return {name: value for name, value in tags.items() if math.isfinite(value)}, float(totals[1])

    def graph(self) -> Any:
        """Returns the graph of the forward and backward pass, for TensorBoard, or None if the step runs eagerly."""
        lane_count, arguments = self._to_device(*self.example_inputs()[0])
        program = self.gradients_program(self._phase, lane_count)
        return program.trace(*arguments).graph.as_graph_def() if isinstance(program, Graph | Program) else None

    def state(self) -> list[Weight]:
        """Returns all that a checkpoint needs beside the model, under the names that it has there."""
        return [*self._optimizer.state(), *self._counters()]

    def variables(self) -> list[tf.Variable]:
        """Returns the variables behind `state`, for a broadcast."""
        return [*self._optimizer.variables(), *(weight.variable for weight in self._counters())]

    def _counters(self) -> list[Weight]:
        named = {"step.totals": self._totals, "step.grad_norm": self._grad_norm, "step.failures": self._failures}
        return [*self.loss_scale.state(), *(Weight(*item) for item in named.items())]

    def _trace_gradients(self, phase: int) -> None:
        """Queues every shape's compilation now. Later, all ranks would wait each time that one met a new shape."""
        self._compiled_phases.add(phase)
        for inputs in self.example_inputs():
            lane_count, arguments = self._to_device(*inputs)
            self.compilations.add(self.gradients_program(phase, lane_count), *arguments)

    def _accumulate(self, micro_batches: list[_StagedMicroBatch]) -> Iterable[tf.Tensor]:
        """Accumulates the micro-batches' flat gradients. The last one runs only as far as the result is read."""
        vectors = self._run_micro_batch(*micro_batches[0])
        for later in micro_batches[1:]:
            vectors = _running_sums(deque(vectors), self._run_micro_batch(*later))
            watchdog.progress()
        return vectors

    def _run_micro_batch(self, lane_count: int, arguments: tuple[Any, ...]) -> Iterable[tf.Tensor]:
        """Returns a micro-batch's flat gradient vectors, the last first. Each may be computed only as it is read."""
        return self.gradients_program(self._phase, lane_count)(*arguments)

    def _gradients_program(self, phase: int, lane_count: int) -> Callable[..., Iterable[tf.Tensor]]:
        """Makes the program that runs a micro-batch forward and backward, and gives its vectors, the last first."""

        def last_first(lanes: Lanes, terms: tf.Tensor, controls: tf.Tensor, update_key: tf.Tensor) -> list[tf.Tensor]:
            if not lanes:  # There are more ranks than windows.
                return self.layout.without_gradients(controls)[::-1]
            run_lane = self.execution.for_each_lane(partial(self._totals_and_gradients, self.trainable.sources(phase)))
            totals, *gradients = zip(*(run_lane(batch, keys, terms, update_key) for batch, keys in lanes), strict=True)
            metrics = tf.concat([controls, tf.add_n(totals)], 0)
            return self.layout.joined(metrics, gradients, self.execution.kernels)[::-1]

        if self._overlaps and len(self.layout.specs) > 1:
            return ProgramInParts(last_first, "gradients")
        lanes = [(self._objective.spec, KEYS_SPEC)] * lane_count
        others = [tf.TensorSpec([]), tf.TensorSpec(_ZERO_CONTROLS.shape), tf.TensorSpec([2], tf.uint32)]
        return self.execution.program(last_first, "gradients", [lanes, *others])

    def _totals_and_gradients(
        self, sources: list[tf.Variable], batch: Any, keys: tf.Tensor, terms: tf.Tensor, update_key: tf.Tensor
    ) -> list:
        """Runs one lane (a slice of a micro-batch). The loss is divided by the update's `terms`, so gradients add."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            measured = self._objective(batch, self.execution.dropout(keys, self._dropout, update_key))
            loss = measured.loss_sum * (self.loss_scale.value / terms)
        gradients = tape.gradient(loss, sources, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        gradients = self.trainable.gradients(gradients)
        # With an unused output, such as a sparse gradient's shape, TensorFlow would optimise this once for each lane.
        return [measured.totals, *((g.values, g.indices) if isinstance(g, tf.IndexedSlices) else g for g in gradients)]

    def _check_and_apply(self, vectors: list[tf.Tensor], pieces: list[tf.Tensor]) -> tf.Tensor:
        """Clips and applies the summed gradients, unless they are not finite. Returns the ranks' requests as bits.

        `vectors` are the flat allreduced buffers, and `pieces` the same values split into the metrics and gradients.
        The metrics begin with the controls: the learning rate, then how many ranks made each `Request`, such as SAVE.
        """
        metrics, *gradients = self.layout.trimmed(pieces)
        rate, request_counts, totals = metrics[0], metrics[1:_CONTROL_COUNT], metrics[_CONTROL_COUNT:]
        # Unscaled after the allreduce, so that all ranks see the same overflow.
        scale = self.loss_scale.value.read_value()
        norm = self.layout.gradient_norm(vectors) / scale
        loss_is_finite = tf.math.is_finite(totals[0])
        finite = loss_is_finite & tf.math.is_finite(norm)
        clipping = self._max_norm / tf.maximum(norm, self._max_norm) if self._max_norm else 1.0
        factor = tf.where(finite, clipping / scale, 0.0)
        self._optimizer.apply(gradients, factor, rate, finite)

        self.loss_scale.update(finite)
        self._grad_norm.assign(norm)
        self._totals.assign_add(tf.cast(tf.where(loss_is_finite, totals, 0.0), tf.float64))
        curable = loss_is_finite & (scale > 1)  # by a lower loss scale
        failures = self._failures.assign(tf.where(finite | curable, tf.zeros([], tf.int64), self._failures + 1))
        give_up = tf.cast(failures >= NON_FINITE_LIMIT, tf.int64) * Request.GIVE_UP.value
        return tf.reduce_sum(tf.cast(request_counts > 0, tf.int64) * _REQUEST_BITS) + give_up


def _running_sums(totals: deque[tf.Tensor], vectors: Iterable[tf.Tensor]) -> Iterator[tf.Tensor]:
    """Adds each vector to its total as it is read, and lets go of the old total."""
    return (totals.popleft() + vector for vector in vectors)
