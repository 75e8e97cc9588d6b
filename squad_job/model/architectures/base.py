"""The Architecture seam: a model's weights under PyTorch's names and shapes, and a forward pass with no padding."""

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import tensorflow as tf

from squad_job.data.windows import Batch
from squad_job.errors import InputError
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.gpu.fused.variants import LayerSizes
from squad_job.model.kernels.operands import Pair
from squad_job.model.model_types import has_own_architecture
from squad_job.model.weights import Model, Weight

# From a batch to its start and end logits, [rows * width, 2] in float32, in the order of `batch.ids` flattened.
# A token may attend only to those in its row that have the same `batch.segments`, and its position is in
# `batch.positions`. The pass takes a site from the dropout for each of its dropout layers, always in the same order.
Encoder = Callable[[Batch, Dropout], tf.Tensor]


class Declared(NamedTuple):
    shape: tuple[int, ...]  # PyTorch's
    is_dense_kernel: bool = False  # a Linear's weight, which the forward pass gets transposed, as [inputs, outputs].


def table(name: str, rows: int, size: int) -> dict[str, Declared]:
    return {f"{name}.weight": Declared((rows, size))}


def dense(name: str, inputs: int, outputs: int, *, bias: bool = True) -> dict[str, Declared]:
    weight = {f"{name}.weight": Declared((outputs, inputs), is_dense_kernel=True)}
    return weight | {f"{name}.bias": Declared((outputs,))} if bias else weight


def norm(name: str, size: int, *, bias: bool = True) -> dict[str, Declared]:
    weight = {f"{name}.weight": Declared((size,))}
    return weight | {f"{name}.bias": Declared((size,))} if bias else weight


def pair(weights: Mapping[str, tf.Variable], name: str) -> Pair:
    """Returns the weight of the module `name`, and its bias or None."""
    bias = weights.get(f"{name}.bias")
    weight = tf.nest.map_structure(tf.convert_to_tensor, weights[f"{name}.weight"])
    return weight, None if bias is None else tf.convert_to_tensor(bias)


def lookup(embeddings: tf.Variable, ids: tf.Tensor) -> tf.Tensor:
    """Looks up embeddings in a variable's value. Gathering from the variable itself would copy it at each update."""
    return tf.gather(tf.convert_to_tensor(embeddings), ids)


class Architecture(ABC):
    """Declares a model type's weights. The constructor raises `InputError` for an option that is not implemented."""

    prefix: ClassVar[str]  # PyTorch puts it before the name of every weight but the head's.
    pytorch_class: ClassVar[str]  # for the export's config.json
    head: ClassVar[tuple[str, ...]] = ("qa_outputs",)  # the layers after the encoder
    layer_prefix: ClassVar[str] = "layers"  # A layer's name is this and its number.
    may_downcast: ClassVar[bool] = False  # The model is large, so frozen weights are held in the compute dtype.
    adapted: tuple[str, ...]  # the ends of the names of the dense layers that LoRA adapts by default
    fused_sizes: LayerSizes | None = None  # The GPU's fused kernels are checked at these. With None, it runs unfused.

    def __init__(self, config: Any) -> None:
        self.config = config
        if config.pruned_heads:
            self.refuse("pruned_heads", "Use the model as it was before it was pruned.")

    @property
    def layers(self) -> list[str]:
        """The layers' name prefixes, in the order in which they run. A repeated one shares its weights."""
        return [f"{self.layer_prefix}.{n}" for n in range(self.config.num_hidden_layers)]

    def is_for_another_model(self, name: str) -> bool:
        """Returns whether to skip this weight of the file that is being loaded."""
        return False

    def require(self, option: str, implemented: Collection[Any], default: Any = None) -> None:
        if getattr(self.config, option, default) not in implemented:
            self.refuse(option, f"Choose a model in which it is {' or '.join(map(json.dumps, implemented))}.")

    def refuse(self, option: str, fix: str) -> NoReturn:
        raise InputError(
            f"The config.json of {self.config.name_or_path} sets {option} to "
            f"{json.dumps(getattr(self.config, option))}, which is not implemented. {fix}"
        )

    @abstractmethod
    def declare_weights(self) -> dict[str, Declared]:
        """Lists the weights' shapes, by their names without the prefix."""

    def full_name(self, name: str) -> str:
        return name if name.split(".")[0] in self.head else f"{self.prefix}.{name}"

    def new_model(self) -> Model:
        dtype = tf.bfloat16 if self.may_downcast else tf.float32  # Loading then gives each the type of its file.
        weights = []
        for name, (shape, transposed) in self.declare_weights().items():
            variable = tf.Variable(tf.zeros(shape[::-1] if transposed else shape, dtype))
            weights.append(Weight(self.full_name(name), variable, transposed, may_downcast=self.may_downcast))
        return Model(self.config, weights, self.prefix, self.pytorch_class, self.head)


class EncoderArchitecture(Architecture):
    """An architecture that gives start and end logits for a span."""

    @abstractmethod
    def encoder(self, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool) -> Encoder:
        """Builds the forward pass over `weights`, which has the declared names.

        They are our own variables or a transformers model's. A weight matrix may be `Adapted`, which blocks accept.
        The pass is made of the blocks of `execution.kernels`, and a layer that runs through `execution.layer`
        obeys --gradient_checkpointing. Without `gradients`, the pass is only for inference.
        If `execution.batching` is "portable", the pass is traced for ONNX. Each row is then one window, padded at its
        end, `batch.segments` is its mask, both sizes are unknown, and only ops that tf2onnx converts will do.
        """


def own_architecture(config: Any) -> Architecture | None:
    """Returns our architecture for this config, or None if the model runs on transformers' own class."""
    if not has_own_architecture(config.model_type):
        return None
    return importlib.import_module(f"{__package__}.{config.model_type.replace('-', '_')}").ARCHITECTURE(config)
