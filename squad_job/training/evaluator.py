"""Runs the model over a set's windows on all ranks, and gathers the logits."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from squad_job import watchdog
from squad_job.cluster import Cluster
from squad_job.data.batches import Batch
from squad_job.data.order import evaluation_batches
from squad_job.data.windows import Windows
from squad_job.errors import JobError, NotFinite
from squad_job.model.dropout import Dropout
from squad_job.model.forward import BATCH_SPEC
from squad_job.training import span_metrics
from squad_job.training.execution import Execution

_ROUND = 2  # batches for each rank between two looks for a request to stop


@dataclass(frozen=True)
class Pass:
    logits: list[np.ndarray]  # for each window, [2, length]
    validation: dict[str, float]  # the val_* tags


class Evaluator:
    def __init__(
        self,
        model: Any,
        execution: Execution,
        cluster: Cluster,
        batch_size: int,
        *,
        bar: bool,
        loss: span_metrics.Loss = span_metrics.window_losses,
    ) -> None:
        self._execution = execution
        self._cluster = cluster
        self._batch_size = batch_size
        self._bar = bar
        forward = execution.forward(model, gradients=False)

        def infer(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
            logits = forward(batch, Dropout())
            return logits, span_metrics.span_totals(logits, loss(logits, batch), batch)

        self._infer = execution.traced(execution.compiled(infer), [BATCH_SPEC])
        self._lanes = ThreadPoolExecutor(execution.lanes, "evaluation")

    def run(self, windows: Windows, between_rounds: Callable[[], None] = lambda: None) -> Pass:
        """Each round gives every rank a few batches, while batches last. All ranks call `between_rounds` alike."""
        batches = evaluation_batches(windows.lengths, self._batch_size, padded=self._execution.batching == "padded")
        batcher = self._execution.batcher(windows, self._batch_size)
        rank, size = self._cluster.rank, self._cluster.size
        mine: dict[int, tuple[list[np.ndarray], np.ndarray]] = {}
        tokens = int(windows.lengths.sum())
        with tqdm(
            desc="Evaluating", total=tokens, unit="tok", unit_scale=True, leave=False, disable=not self._bar
        ) as bar:
            for first in range(0, len(batches), size * _ROUND):
                between_rounds()
                in_round = range(first, min(first + size * _ROUND, len(batches)))
                results = self._lanes.map(lambda n: self._run_batch(batcher(batches[n])), in_round[rank::size])
                mine |= zip(in_round[rank::size], results, strict=True)
                watchdog.progress()
                bar.update(sum(int(windows.lengths[batches[n]].sum()) for n in in_round))

        done = {number: result for share in self._cluster.gather(mine) for number, result in share.items()}
        logits = {index: row for n, chosen in enumerate(batches) for index, row in zip(chosen, done[n][0], strict=True)}
        totals = np.sum([done[n][1] for n in range(len(batches))], 0, np.float64)
        if not all(np.isfinite(row).all() for row in logits.values()):
            raise NotFinite(
                f"The model's logits are not finite in {self._execution.precision}. Check its weights, or try another "
                "--precision."
            )
        return Pass([logits[index] for index in range(len(windows))], span_metrics.means(totals, "val"))

    def gives_finite_logits(self, windows: Windows) -> bool:
        """Tries one window, on this rank alone. Weights that have blown up are often still finite themselves."""
        (logits,), _ = self._run_batch(self._execution.batcher(windows, 1)(np.array([0])))
        return bool(np.isfinite(logits).all())

    def _run_batch(self, batch: Batch) -> tuple[list[np.ndarray], np.ndarray]:
        try:
            logits, totals = self._infer(batch)
        except tf.errors.ResourceExhaustedError:
            raise JobError(
                f"The device ran out of memory while evaluating {self._batch_size} windows at once. Run again with "
                f"--per_device_eval_batch_size {max(self._batch_size // 2, 1)}; the run and its scores stay the same."
            ) from None
        rows = zip(logits.numpy(), batch.lengths, strict=True)
        return [row[:, :length].copy() for row, length in rows if length], totals.numpy()
