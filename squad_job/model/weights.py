"""A model and its weights, under the names and shapes that PyTorch gives them, which is how all our files hold them."""

import hashlib
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.errors import InputError
from squad_job.model.kernels.operands import Adapted, to_fp32

OUTPUT_LAYER = "lm_head.weight"  # a generative model's, unless it is tied to the embeddings
# Constants that older files hold, and a bias that the first T5 files have but no T5 reads.
_NEVER_READ = re.compile(
    r"_ids$|\.inv_freq$|\.(attn|crossattention)\.(masked_)?bias$|EncDecAttention\.relative_attention_bias"
)


@dataclass
class Weight:
    name: str  # as in PyTorch's state dict
    variable: tf.Variable
    transposed: bool = False  # A dense matrix is [inputs, outputs] in memory, and [outputs, inputs] in a file.
    reshaped_to: tuple[int, ...] | None = None  # the stored shape, where PyTorch puts an axis of length 1 elsewhere
    may_downcast: bool = False  # It is float32 only if it must be. A change of type replaces its variable.
    adapter: Callable[[], tuple[tf.Tensor, tf.Tensor]] | None = None  # gives LoRA's two factors, if it has any

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.reshaped_to or tuple(self.variable.shape)[:: -1 if self.transposed else 1]

    @property
    def is_vector(self) -> bool:
        """Whether it is a bias or a norm's weight. TensorFlow's GPT-2 keeps its biases as matrices of one row."""
        return self.variable.shape.rank == 1 or self.name.endswith(".bias")

    def merged(self) -> tf.Tensor:
        """Returns the value, with any adapter's product added."""
        return to_fp32(self.variable) + tf.matmul(*self.adapter()) if self.adapter else self.variable

    def value(self) -> np.ndarray:
        """Returns a copy on the host, with any adapter merged in."""
        return np.asarray(self.merged().numpy())

    def stored(self) -> np.ndarray:
        """Returns a copy in PyTorch's shape. It need not be contiguous."""
        value = self.value()
        return (value.T if self.transposed else value).reshape(self.stored_shape)

    def restore(self, stored: np.ndarray) -> None:
        """Sets the value from an array in PyTorch's shape, and drops any adapter."""
        value = (stored.T if self.transposed else stored).reshape(self.variable.shape)
        dtype = tf.as_dtype(value.dtype) if self.may_downcast else self.variable.dtype
        value = value.astype(dtype.as_numpy_dtype, order="C", copy=False)
        if self.adapter or dtype != self.variable.dtype:  # A graph that has the adapter must not see it merged too.
            self.variable, self.adapter = tf.Variable(value), None
        else:
            self.variable.assign(value)

    def hold_as(self, dtype: tf.DType) -> None:
        """Casts the weight if it `may_downcast`. That replaces its variable, which graphs already traced do not see."""
        if self.may_downcast and dtype != self.variable.dtype:
            self.variable = tf.Variable(tf.cast(self.variable, dtype))


@dataclass(eq=False)
class Model:
    """A model's weights: our own variables, or those of the transformers model `stock`, which is trained in place."""

    config: Any
    weights: list[Weight]
    prefix: str  # of the base model's weight names, which a file with no head leaves out
    pytorch_class: str
    head: tuple[str, ...]  # the layers after the encoder, which a pretrained model's file may lack
    stock: Any = None
    _has_random_head: bool = False

    @property
    def variables(self) -> list[tf.Variable]:
        return [weight.variable for weight in self.weights]

    @property
    def trainable_weights(self) -> list[Weight]:
        """The weights, without any that a caller has frozen in its own model."""
        if self.stock is None:
            return self.weights
        trainable = {variable.ref() for variable in self.stock.trainable_variables}
        return [weight for weight in self.weights if weight.variable.ref() in trainable]

    @property
    def for_caller(self) -> Any:
        """The model that a Python caller gets: the transformers model if there is one, or else this."""
        return self if self.stock is None else self.stock

    @property
    def has_random_head(self) -> bool:
        """Whether the head is untrained. A transformers model holds this flag itself, so the next Trainer sees it."""
        return self._has_random_head if self.stock is None else getattr(self.stock, "has_random_head", False)

    def mark_head(self, *, is_random: bool) -> None:
        self._has_random_head = is_random
        if self.stock is not None:
            self.stock.has_random_head = is_random

    def is_in_head(self, weight: Weight) -> bool:
        return weight.name.startswith(tuple(f"{layer}." for layer in self.head))

    def short_name(self, name: str) -> str:  # so that names match in files with and without a head
        name = name.removeprefix(f"{self.prefix}.")
        # The first BERT files name LayerNorm's weights as TensorFlow does.
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def operands(self) -> dict[str, tf.Variable | Adapted]:
        """Returns the weights as a forward pass takes them, by their names without the prefix."""
        return {
            self.short_name(each.name): Adapted(each.variable, *each.adapter()) if each.adapter else each.variable
            for each in self.weights
        }

    def hold(self, dtype: tf.DType, learning: Container[str] = ()) -> None:
        """Casts the matrices that `may_downcast` to `dtype`. Vectors, and the weights in `learning`, become float32."""
        for weight in self.weights:
            weight.hold_as(tf.float32 if weight.name in learning or weight.is_vector else dtype)

    def merge_adapters(self) -> None:
        for weight in self.weights:
            if weight.adapter:
                weight.restore(weight.stored())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for weight in sorted(self.weights, key=lambda weight: weight.name):
            digest.update(weight.value().astype(np.float32, copy=False).data)
        return digest.hexdigest()

    def assign(self, tensors: Mapping[str, np.ndarray], *, origin: str = "The copy", seed: int = 0) -> bool:
        """Sets every weight. Only the head may be missing: it is then drawn from `seed`, and the result is False."""
        found = {self.short_name(name): name for name in tensors}  # Names only, as `tensors` may read lazily.
        missing = [weight for weight in self.weights if self.short_name(weight.name) not in found]
        if lost := [weight.name for weight in missing if not self.is_in_head(weight)]:
            raise InputError(
                f"{origin} lacks {len(lost)} of the model's weights, such as {lost[0]}. "
                "Check that its config.json and its weights belong together."
            )
        for weight in self.weights:
            name = found.get(self.short_name(weight.name))
            if name is None:
                weight.variable.assign(self._fresh_value(weight, seed))
            elif (value := tensors[name]).squeeze().shape == tuple(size for size in weight.stored_shape if size != 1):
                weight.restore(value)
            else:
                raise InputError(
                    f"In {origin}, {weight.name} has the shape {value.shape}, but config.json calls for "
                    f"{weight.stored_shape}. Check that the two belong together."
                )
        return not missing

    def unused_among(self, names: Iterable[str]) -> list[str]:
        """Lists the unused names within the model's own modules, such as an extra layer. Other heads do not count."""
        used = {self.short_name(weight.name) for weight in self.weights}
        parts = {name.split(".")[0] for name in used}
        unused = {name: short for name in names if (short := self.short_name(name)) not in used}
        return sorted(
            name for name, short in unused.items() if short.split(".")[0] in parts and not _NEVER_READ.search(name)
        )

    def _fresh_value(self, weight: Weight, seed: int) -> np.ndarray:
        shape, std = weight.variable.shape, getattr(self.config, "initializer_range", 0.02)
        if weight.is_vector:  # A bias starts at 0, and a norm's weight at 1.
            return np.full(shape, not weight.name.endswith(".bias"), np.float32)
        return np.random.RandomState(seed).normal(0, std, shape).astype(np.float32)


def copies_of(weights: Sequence[Weight]) -> dict[str, np.ndarray]:
    return {weight.name: weight.stored() for weight in weights}
