"""Runs a model over a set's windows on all ranks. No other part of inference needs to know of ranks."""

import gc
import logging
import math
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from squad_job.config import Config
from squad_job.data.cache import TeacherCache
from squad_job.distributed.cluster import Cluster
from squad_job.errors import JobError, NotFinite, count_of
from squad_job.inference.loaded_model import LoadedModel
from squad_job.inference.runner import Runner
from squad_job.model.files.finding import ModelFiles
from squad_job.model.source import open_source
from squad_job.runtime.log import progress_bar
from squad_job.tasks.base import Outcome, means

log = logging.getLogger(__name__)

T = TypeVar("T")
_WINDOWS_A_FILE = 4096  # of a teacher's logits


@dataclass(frozen=True)
class Pace:
    """Says how often a long set lets other work in. Sets from several threads get a round each in turn."""

    before_round: Callable[[], None] = lambda: None  # Every rank calls it, so it may make a collective.
    round_seconds: float = 5
    cpu_batch_tokens: float = math.inf  # A round cannot end inside a batch, which takes a CPU seconds.


@dataclass(frozen=True)
class SetOutputs:
    outputs: list[Any]  # for each window, of the task's kind
    validation: dict[str, float]  # the val_* tags


_ALONE, _USUAL_PACE = Cluster(), Pace()


def run_windows(
    runner: Runner, windows: Any, cluster: Cluster = _ALONE, pace: Pace = _USUAL_PACE, *, answering: bool = True
) -> SetOutputs:
    """Has each rank run its share of the batches, in rounds of a few seconds, and gives every rank all the outputs."""
    sharing_errors = nullcontext if cluster.is_elastic else cluster.sharing_errors  # There, a rank fails alone.
    with sharing_errors():
        batcher = runner.batcher_for(windows, pace.cpu_batch_tokens)
    batches = batcher.evaluation_batches()
    share = range(cluster.rank, len(batches), cluster.size)
    waiting = iter(share)
    mine: dict[int, Outcome] = {}

    def work_for(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and (number := next(waiting, None)) is not None:
            mine[number] = runner.run(batcher(batches[number]), answering=answering)
            bar.update()

    is_hidden = not (runner.shows_bar and cluster.is_rank_zero)
    with progress_bar("Evaluating", total=len(share), unit="batch", leave=False, disable=is_hidden) as bar:
        unfinished = True
        while unfinished:
            pace.before_round()
            with sharing_errors():
                list(runner.threads.map(work_for, [pace.round_seconds] * runner.thread_count))
            (unfinished,) = cluster.any([len(mine) < len(share)])

    done = {number: result for theirs in cluster.gather(mine) for number, result in theirs.items()}
    outcomes = [done[number] for number in range(len(batches))]
    if not all(outcome.finite for outcome in outcomes):
        raise NotFinite(
            f"The model's logits are not finite in {runner.precision}. Check its weights, or try another --precision."
        )
    outputs = {
        index: output
        for chosen, outcome in zip(batches, outcomes, strict=True)
        for index, output in zip(chosen, outcome.outputs, strict=True)
    }
    totals = np.array([outcome.totals for outcome in outcomes], np.float64).sum(0)
    return SetOutputs([outputs[n] for n in range(len(windows))], means(totals, runner.inference.metric_names, "val"))


class _Load(NamedTuple):
    """Tells the other ranks to get a runner ready."""

    model_id: uuid.UUID
    files: ModelFiles | None
    settings: Config


class _Run(NamedTuple):
    """Tells the other ranks to run their share of the windows on that runner."""

    windows: Any


@dataclass(frozen=True)
class Workers:
    """The ranks that run windows for rank 0, inside `lead`. The default is this process alone."""

    _cluster: Cluster = field(default_factory=Cluster)
    pace: Pace = _USUAL_PACE

    def load(self, model: LoadedModel, settings: Config) -> Callable[[Any], list[Any]]:
        """Gets the model ready on every rank. Returns a function from windows to outputs, for until the next `load`."""
        cluster = self._cluster
        cluster.on_rank_zero(lambda: _Load(model.id, model.source.files, settings))
        runner = _runner_on_all_ranks(cluster, lambda: model, settings)

        def run(windows: Any) -> list[Any]:
            cluster.on_rank_zero(lambda: _Run(windows))
            return run_windows(runner, windows, cluster, self.pace).outputs

        return run


def lead(cluster: Cluster, work: Callable[[Workers], T], own_copy: LoadedModel | None = None) -> T:
    """Runs `work` on rank 0, while the other ranks serve it as `Workers`. Every rank gets its result or its error.

    The others use their `own_copy` of the model, or else open the files that rank 0 names.
    """
    cluster = replace(cluster, members=())  # No rank may fail alone here, even in an elastic job.
    if cluster.is_rank_zero:
        return cluster.on_rank_zero(lambda: work(Workers(cluster)))
    opened: dict[uuid.UUID, LoadedModel] = {}

    def model_for(order: _Load) -> LoadedModel:
        if not own_copy and order.model_id not in opened:
            opened.clear()
            gc.collect()  # Graphs hold cycles, and the next model needs the memory.
            opened[order.model_id] = LoadedModel(open_source(order.settings, order.files, allow_onnx=True))
        return own_copy or opened[order.model_id]

    while True:
        message: Any = cluster.on_rank_zero(lambda: None)
        with suppress(JobError):  # Rank 0 has the same error. Unless it handles that, its next message raises it.
            if isinstance(message, _Load):
                runner = None  # Frees the last model's graphs.
                runner = _runner_on_all_ranks(cluster, partial(model_for, message), message.settings)
            elif isinstance(message, _Run):
                assert runner
                run_windows(runner, message.windows, cluster)
            else:
                return message


def fill_cache(
    cluster: Cluster,
    open_cache: Callable[[], TeacherCache],
    wanted: np.ndarray,
    windows_at: Callable[[np.ndarray], Any],
    open_model: Callable[[], LoadedModel],
    settings: Config,
) -> TeacherCache:
    """Returns this rank's cache of teacher logits, once the ranks have computed what any lacks of `wanted`."""
    cache = cluster.rank_zero_first(open_cache)
    missing = wanted[np.any(cluster.gather(cache.lacks(wanted)), 0)]  # Hosts need not share a disk.
    if len(missing):
        log.info("Running the teacher %s over %s", settings.model_name_or_path, count_of(len(missing), "window"))
        runner = _runner_on_all_ranks(cluster, lru_cache(open_model), settings)
        for first in range(0, len(missing), _WINDOWS_A_FILE):
            chosen = missing[first : first + _WINDOWS_A_FILE]
            cluster.rank_zero_first(
                partial(cache.add, chosen, run_windows(runner, windows_at(chosen), cluster).outputs)
            )
        cluster.on_rank_zero(partial(cache.share, missing))
    return cache


def _runner_on_all_ranks(cluster: Cluster, get_model: Callable[[], LoadedModel], settings: Config) -> Runner:
    cluster.rank_zero_first(lambda: get_model().download(settings))
    with cluster.sharing_errors():
        return get_model().runner_for(settings)
