"""Runs the model over a set's windows on all ranks, and gathers what it gives."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from squad_job import watchdog
from squad_job.cluster import Cluster
from squad_job.data.order import evaluation_batches
from squad_job.errors import JobError, NotFinite
from squad_job.training.execution import Execution
from squad_job.training.task import Inference, Outcome
from squad_job.training.totals import means

_ROUND = 2  # batches for each rank between two looks for a request to stop


@dataclass(frozen=True)
class Pass:
    outputs: list[Any]  # for each window, of the task's kind
    validation: dict[str, float]  # the val_* tags


class Evaluator:
    def __init__(
        self, inference: Inference, execution: Execution, cluster: Cluster, batch_size: int, *, bar: bool
    ) -> None:
        self._inference = inference
        self._execution = execution
        self._cluster = cluster
        self._batch_size = batch_size
        self._bar = bar
        self._lanes = ThreadPoolExecutor(execution.lanes, "evaluation")

    @property
    def validates_as_it_answers(self) -> bool:
        return self._inference.validate is self._inference.answer

    def run(self, windows: Any, between_rounds: Callable[[], None] = lambda: None, *, answering: bool = True) -> Pass:
        """Each round gives every rank a few batches, while batches last. All ranks call `between_rounds` alike."""
        batches = evaluation_batches(windows.lengths, self._batch_size, padded=self._execution.batching == "padded")
        batcher = self._inference.batcher(windows, self._batch_size)
        work = self._inference.answer if answering else self._inference.validate
        rank, size = self._cluster.rank, self._cluster.size
        mine: dict[int, Outcome] = {}
        tokens = int(windows.lengths.sum())
        # In a log file each redraw stays, and so do the escape codes that place a second bar.
        pace: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 5, "mininterval": 5, "position": 0}
        with tqdm(
            desc="Evaluating", total=tokens, unit="tok", unit_scale=True, leave=False, disable=not self._bar, **pace
        ) as bar:
            for first in range(0, len(batches), size * _ROUND):
                between_rounds()
                in_round = range(first, min(first + size * _ROUND, len(batches)))
                results = self._lanes.map(lambda n: self._attempt(work, batcher(batches[n])), in_round[rank::size])
                mine |= zip(in_round[rank::size], results, strict=True)
                watchdog.progress()
                bar.update(sum(int(windows.lengths[batches[n]].sum()) for n in in_round))

        done = {number: result for share in self._cluster.gather(mine) for number, result in share.items()}
        outcomes = [done[number] for number in range(len(batches))]
        if not all(outcome.finite for outcome in outcomes):
            raise NotFinite(
                f"The model's logits are not finite in {self._execution.precision}. Check its weights, or try another "
                "--precision."
            )
        outputs = {
            index: output
            for chosen, outcome in zip(batches, outcomes, strict=True)
            for index, output in zip(chosen, outcome.outputs, strict=True)
        }
        totals = np.sum([outcome.totals for outcome in outcomes], 0, np.float64)
        return Pass([outputs[n] for n in range(len(windows))], means(totals, self._inference.metric_names, "val"))

    def gives_finite_logits(self, windows: Any) -> bool:
        """Tries one window, on this rank alone. Weights that have blown up are often still finite themselves."""
        return self._attempt(self._inference.validate, self._inference.batcher(windows, 1)(np.array([0]))).finite

    def _attempt(self, work: Callable[[Any], Outcome], batch: Any) -> Outcome:
        try:
            return work(batch)
        except tf.errors.ResourceExhaustedError:
            raise JobError(
                f"The device ran out of memory while evaluating {self._batch_size} windows at once. Run again with "
                f"--per_device_eval_batch_size {max(self._batch_size // 2, 1)}; the run and its scores stay the same."
            ) from None
