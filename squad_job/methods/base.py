"""The Method seam. A method changes a run's loss, its batches, or which of its variables learn."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tensorflow as tf

from squad_job.config import Config
from squad_job.data.question_sets import QuestionSet
from squad_job.data.windows import Batcher
from squad_job.errors import InputError
from squad_job.model.export import Exporter
from squad_job.model.files.tensors import WEIGHTS, read_tensors
from squad_job.model.model_types import STOCK_GENERATIVE
from squad_job.model.weights import Model, Weight
from squad_job.runtime.plugins import plugin_names
from squad_job.tasks.base import Objective, Task

FillCache = Callable[..., Any]  # `run_windows.fill_cache`, with its first argument given


class Trainable:
    """The weights that learn: by default all the trainable ones. A method's subclass gives the optimizer others.

    Between steps, the model's weights always stand for the whole current model. So no evaluation or export needs to
    know of a method.
    """

    has_phases = False

    def __init__(self, model: Model) -> None:
        self.model = model
        model.merge_adapters()  # An earlier run in this process may have left some.
        # What the optimizer updates, and whose gradients cross the network.
        self.weights: list[Weight] = model.trainable_weights

    def hold_weights(self, frozen_type: tf.DType) -> None:
        """Casts what learns to float32, and a decoder's frozen matrices to `frozen_type`. Call it before tracing."""
        self.model.hold(frozen_type, learning={weight.name for weight in self.weights})

    def begin(self) -> None:
        """Initialises what learns, on rank 0 before a new run's first step. The others then get `shared_variables`."""

    def phase(self, update: int) -> int:
        """Returns the phase that this update belongs to. Each phase has its own `sources`, and so its own graph."""
        return 0

    def enter(self, update: int) -> bool:
        """Prepares for this update, and returns whether to reset the optimizer's state."""
        return False

    def sources(self, phase: int) -> list[tf.Variable]:
        """Returns the model's variables to take gradients for."""
        return [weight.variable for weight in self.weights]

    def gradients(self, gradients: list[Any]) -> list[Any]:
        """Maps the gradients of `sources` to the gradients of `weights`."""
        return gradients

    def update_model(self) -> None:
        """Applies `weights` to the model, after the optimizer has changed them."""

    def snapshot(self, exporter: Exporter) -> Callable[[Path], None]:
        """Returns a function that writes what has been learnt so far into a checkpoint."""
        return exporter.snapshot()

    def load(self, checkpoint: Path) -> None:
        """Restores the weights from a checkpoint, on rank 0."""
        self.model.assign(read_tensors([checkpoint / WEIGHTS]), origin=str(checkpoint))

    def shared_variables(self) -> list[tf.Variable]:
        """Returns the variables that hold all that has been learnt, for a broadcast from one rank to the others."""
        return self.model.variables

    def layout(self) -> Any:
        """Describes `shared_variables`, so that another rank can prepare to receive them. By default, by dtype."""
        return [variable.dtype.name for variable in self.model.variables]

    def take_layout(self, layout: Any) -> None:
        """Prepares to receive the variables of a rank that has this `layout`."""
        for weight, dtype in zip(self.model.weights, layout, strict=True):
            weight.hold_as(tf.as_dtype(dtype))

    def write_extras(self, output: Path) -> None:
        """Writes any further files beside the exported model."""


@dataclass(frozen=True)
class LearningPlan:
    objective: Objective
    batcher: Batcher
    trainable: Trainable


class Method(ABC):
    """A way to train. Rank 0 makes it before the weights are loaded, and sends it to the others, so it must pickle."""

    switch: ClassVar[str]  # the setting that turns it on

    def __init__(self, settings: Config, task: Task) -> None:
        self._settings = settings
        self.contents: dict[str, Any] = {}  # hashes of the files that it reads, which must not change on a resume

    @abstractmethod
    def applied_to(self, plan: LearningPlan, model: Model) -> LearningPlan:
        """Returns the changed plan. The data is still being tokenized, so the batcher has only a sample of windows."""

    def with_data(self, batcher: Batcher, train: QuestionSet, windows_taken: int, fill_cache: FillCache) -> Batcher:
        """Adapts the batcher once it has all the windows. The whole run will draw `windows_taken` of them."""
        return batcher


def load_methods(settings: Config, task: Task) -> list[Method]:
    """Makes the methods that the settings turn on. Each file of this folder names its class as `METHOD`."""
    kinds = [importlib.import_module(f"{__package__}.{name}").METHOD for name in plugin_names("methods")]
    chosen = [kind for kind in kinds if getattr(settings, kind.switch)]
    if chosen and task.source.config.model_type in STOCK_GENERATIVE:
        raise InputError(
            f"--{chosen[0].switch} is for extractive models and Llama's family, but {task.source.name} is neither. "
            "Drop the flag, or choose another --model."
        )
    return [kind(settings, task) for kind in chosen]
