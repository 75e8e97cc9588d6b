"""A model and its weights, under the names and shapes that PyTorch gives them, which is how all our files hold them."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.errors import InputError

# Constants that older files hold, and a bias that the first T5 files have but no T5 reads.
_NEVER_READ = re.compile(r"_ids$|\.(attn|crossattention)\.(masked_)?bias$|EncDecAttention\.relative_attention_bias")


@dataclass(frozen=True)
class Weight:
    name: str  # as in PyTorch's state dict
    variable: tf.Variable
    transposed: bool = False  # A dense kernel is [inputs, outputs] in memory, and [outputs, inputs] in a file.
    reshaped_to: tuple[int, ...] | None = None  # where PyTorch also has an axis of length 1 elsewhere

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.reshaped_to or tuple(self.variable.shape)[:: -1 if self.transposed else 1]

    @property
    def is_vector(self) -> bool:
        """A bias or a LayerNorm's weight. TensorFlow's GPT-2 keeps its biases as matrices of one row."""
        return self.variable.shape.rank == 1 or self.name.endswith(".bias")

    def stored(self) -> np.ndarray:
        """A copy in the stored shape. It need not be contiguous."""
        value = np.asarray(self.variable.numpy())
        return (value.T if self.transposed else value).reshape(self.stored_shape)

    def restore(self, stored: np.ndarray) -> None:
        value = (stored.T if self.transposed else stored).reshape(self.variable.shape)
        self.variable.assign(value.astype(self.variable.dtype.as_numpy_dtype, order="C", copy=False))


@dataclass
class Model:
    """The variables are our own, or else those of the transformers model `stock`, which is then trained in place."""

    config: Any
    weights: list[Weight]
    prefix: str  # of the encoder's names, which a bare encoder's file leaves out
    pytorch_class: str
    head: tuple[str, ...]  # the layers after the encoder, which a pretrained model's file may lack
    stock: Any = None
    _has_random_head: bool = False

    @property
    def variables(self) -> list[tf.Variable]:
        return [weight.variable for weight in self.weights]

    @property
    def trainable_weights(self) -> list[Weight]:
        """A caller may have frozen some layers of its own model."""
        if self.stock is None:
            return self.weights
        trainable = {variable.ref() for variable in self.stock.trainable_variables}
        return [weight for weight in self.weights if weight.variable.ref() in trainable]

    @property
    def for_caller(self) -> Any:
        """The transformers model, wherever there is one."""
        return self if self.stock is None else self.stock

    @property
    def has_random_head(self) -> bool:
        """A transformers model carries the mark itself, to the next Trainer that is given it."""
        return self._has_random_head if self.stock is None else getattr(self.stock, "has_random_head", False)

    def mark_head(self, *, is_random: bool) -> None:
        self._has_random_head = is_random
        if self.stock is not None:
            self.stock.has_random_head = is_random

    def is_in_head(self, weight: Weight) -> bool:
        return weight.name.startswith(tuple(f"{layer}." for layer in self.head))

    def short_name(self, name: str) -> str:
        name = name.removeprefix(f"{self.prefix}.")
        # The first BERT files name LayerNorm's weights as TensorFlow does.
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def digest(self) -> str:
        digest = hashlib.sha256()
        for weight in sorted(self.weights, key=lambda weight: weight.name):
            digest.update(weight.variable.numpy().data)
        return digest.hexdigest()

    def assign(self, tensors: Mapping[str, np.ndarray], *, origin: str = "The copy", seed: int = 0) -> bool:
        """Sets every weight. Only the head may be missing: it is then drawn from `seed`, and the result is False."""
        found = {self.short_name(name): value for name, value in tensors.items()}
        missing = [weight for weight in self.weights if self.short_name(weight.name) not in found]
        if lost := [weight.name for weight in missing if not self.is_in_head(weight)]:
            raise InputError(
                f"{origin} lacks {len(lost)} of the model's weights, such as {lost[0]}. "
                "Check that its config.json and its weights belong together."
            )
        for weight in self.weights:
            value = found.get(self.short_name(weight.name))
            if value is None:
                weight.variable.assign(self._fresh_value(weight, seed))
            elif value.squeeze().shape == tuple(size for size in weight.stored_shape if size != 1):
                weight.restore(value)
            else:
                raise InputError(
                    f"In {origin}, {weight.name} has the shape {value.shape}, but config.json calls for "
                    f"{weight.stored_shape}. Check that the two belong together."
                )
        return not missing

    def unused_among(self, names: Iterable[str]) -> list[str]:
        """Those that lie inside the model's own parts, such as a further layer. Another task's head does not count."""
        used = {self.short_name(weight.name) for weight in self.weights}
        parts = {name.split(".")[0] for name in used}
        unused = {name: short for name in names if (short := self.short_name(name)) not in used}
        return sorted(
            name for name, short in unused.items() if short.split(".")[0] in parts and not _NEVER_READ.search(name)
        )

    def _fresh_value(self, weight: Weight, seed: int) -> np.ndarray:
        shape, spread = weight.variable.shape, getattr(self.config, "initializer_range", 0.02)
        if weight.is_vector:  # A bias starts at 0, and a norm's weight at 1.
            return np.full(shape, not weight.name.endswith(".bias"), np.float32)
        return np.random.RandomState(seed).normal(0, spread, shape).astype(np.float32)


def copies_of(weights: Sequence[Weight]) -> dict[str, np.ndarray]:
    return {weight.name: weight.stored() for weight in weights}
