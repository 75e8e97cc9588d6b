"""The seam that decides which weights learn."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from squad_job.cluster import Cluster
from squad_job.model.export import Exporter
from squad_job.model.weights import Weight, named_weights
from squad_job.training.publishing import load_everywhere


class Trainable:
    """All of the model's trainable weights. A method's subclass gives the optimizer other `weights`.

    Between steps, the model's own variables always hold the whole current model. So no forward pass, evaluation or
    export needs to know of a method.
    """

    has_phases = False

    def __init__(self, model: Any, cluster: Cluster) -> None:
        self._model, self._cluster = model, cluster
        trainable = {variable.ref() for variable in model.trainable_variables}
        # What the optimizer updates, and whose gradients cross the network.
        self.weights: list[Weight] = [weight for weight in named_weights(model) if weight.variable.ref() in trainable]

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
        load_everywhere(self._model, checkpoint)

    def write_extras(self, output: Path) -> None:
        """Beside the exported model."""
