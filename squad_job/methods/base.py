"""The Method seam. A method changes a run's loss, its batches, or which of its variables learn."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tensorflow as tf

from squad_job.config import Config
from squad_job.data.question_sets import QuestionSet
from squad_job.model.export import Exporter
from squad_job.model.loading import load_saved_weights
from squad_job.model.weights import Model, Weight
from squad_job.runtime.cluster import Cluster
from squad_job.tasks.base import Batches, Objective, Task


class Trainable:
    """All of the model's trainable weights. A method's subclass gives the optimizer other `weights`.

    Between steps, the model's weights always stand for the whole current model. So no evaluation or export needs to
    know of a method.
    """

    has_phases = False

    def __init__(self, model: Model, cluster: Cluster) -> None:
        self.model, self._cluster = model, cluster
        model.merge_adapters()  # of an earlier run in this process
        # What the optimizer updates, and whose gradients cross the network.
        self.weights: list[Weight] = model.trainable_weights

    def hold_weights(self, frozen_type: tf.DType) -> None:
        """Before any graph is traced. Only what the optimizer updates needs to be float32."""
        self.model.hold(frozen_type, learning={weight.name for weight in self.weights})

    def begin(self) -> None:
        """On every rank, before a new run's first step."""

    def phase(self, update: int) -> int:
        """Each phase has `sources`, and so a graph, of its own."""
        return 0

    def enter(self, update: int) -> bool:
        """Before each update. Returns whether the optimizer starts afresh."""
        return False

    def sources(self, phase: int) -> list[tf.Variable]:
        """The model's variables to take gradients for."""
        return [weight.variable for weight in self.weights]

    def gradients(self, of_sources: list[Any]) -> list[Any]:
        """Those of `weights`."""
        return of_sources

    def update_model(self) -> None:
        """After `weights` have changed."""

    def snapshot(self, exporter: Exporter) -> Callable[[Path], None]:
        """Returns a function that writes what has been learnt so far into a checkpoint."""
        return exporter.snapshot()

    def load(self, checkpoint: Path) -> None:
        """On every rank. Only rank 0 need see the folder."""
        load_saved_weights(self.model, checkpoint, self._cluster)

    def share(self, source: int) -> None:
        """Gives every rank all that one of them has learnt."""
        self._cluster.broadcast(self.model.variables, source)

    def write_extras(self, output: Path) -> None:
        """Beside the exported model."""


@dataclass(frozen=True)
class LearningPlan:
    objective: Objective
    batcher: Batches
    trainable: Trainable


class Method(ABC):
    """Every rank makes it before the weights are loaded, so its constructor is the place for cheap checks."""

    switch: ClassVar[str]  # the setting that turns it on

    def __init__(self, settings: Config, task: Task, cluster: Cluster) -> None:
        self._settings, self._task, self._cluster = settings, task, cluster
        self.contents: dict[str, Any] = {}  # of files that it reads, which a resume must keep

    @abstractmethod
    def applied_to(self, plan: LearningPlan, model: Model) -> LearningPlan:
        """While the data is still being tokenized, so the plan's batcher has only a sample of the windows."""

    def with_data(self, batcher: Batches, train: QuestionSet, windows_taken: int) -> Batches:
        """`batcher` has all the windows. The whole run takes that many from the shuffled stream."""
        return batcher
