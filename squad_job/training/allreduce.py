"""Adds up an update's vectors over the ranks, sending each as soon as the backward pass has made it."""

from collections.abc import Callable, Iterable
from functools import partial

import tensorflow as tf

from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.operands import to_fp32
from squad_job.runtime import watchdog
from squad_job.runtime.cluster import Cluster
from squad_job.training.sums import SumsLayout


class Allreduce:
    def __init__(self, layout: SumsLayout, execution: Execution, cluster: Cluster, *, compressed: bool) -> None:
        def start(number: int, vector: tf.Tensor) -> tf.Tensor:
            return cluster.start_sum(tf.cast(vector, tf.float16) if compressed else vector, number)

        def finish(vector: tf.Tensor) -> tf.Tensor:
            return cluster.sum(vector, layout.figures_size if compressed else None)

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
        self._cluster.confirm_sum()
        return [to_fp32(each) for each in reversed(sums)]
