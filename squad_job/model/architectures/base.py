"""The Architecture seam: a model's weights under PyTorch's names and shapes, and a forward pass with no padding."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.model_types import own_types
from squad_job.model.weights import HEAD, Model, Weight

# From a batch to its start and end logits [slots, 2], row by row.
Encoder = Callable[[Batch, Dropout], tf.Tensor]


class Declared(NamedTuple):
    shape: tuple[int, ...]  # as PyTorch has it
    is_dense_kernel: bool = False  # The forward pass is given it transposed, as [inputs, outputs].


def table(name: str, rows: int, size: int) -> dict[str, Declared]:
    return {f"{name}.weight": Declared((rows, size))}


def dense(name: str, inputs: int, outputs: int) -> dict[str, Declared]:
    return {f"{name}.weight": Declared((outputs, inputs), is_dense_kernel=True), f"{name}.bias": Declared((outputs,))}


def norm(name: str, size: int) -> dict[str, Declared]:
    return {f"{name}.weight": Declared((size,)), f"{name}.bias": Declared((size,))}


class Architecture(ABC):
    prefix: ClassVar[str]  # which PyTorch puts before the name of every weight but the head's
    pytorch_class: ClassVar[str]  # for the export's config.json
    first_position: ClassVar[int] = 0

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def declare_weights(self) -> dict[str, Declared]:
        """By their names without the prefix. The head is the dense layer `qa_outputs`."""

    @abstractmethod
    def encoder(self, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool) -> Encoder:
        """`weights` has the declared names. They are our own variables, or those of a caller's transformers model."""

    def new_model(self) -> Model:
        weights = [
            Weight(
                name if name.startswith(HEAD) else f"{self.prefix}.{name}",
                tf.Variable(tf.zeros(shape[::-1] if transposed else shape)),
                transposed,
            )
            for name, (shape, transposed) in self.declare_weights().items()
        ]
        return Model(self.config, weights, self.prefix, self.pytorch_class)


def own_architecture(config: Any) -> Architecture | None:
    """None for a model that runs on transformers' own class."""
    if config.model_type not in own_types():
        return None
    return importlib.import_module(f"{__package__}.{config.model_type.replace('-', '_')}").ARCHITECTURE(config)
