"""The model's variables under PyTorch's names and layouts, which is how all our files hold them."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from transformers.modeling_tf_pytorch_utils import TransposeType, convert_tf_weight_name_to_pt_weight_name

from squad_job.errors import InputError

HEAD = "qa_outputs."
# Constants that older files hold, and a bias that the first T5 files have but no T5 reads.
_NEVER_READ = re.compile(r"_ids$|\.(attn|crossattention)\.(masked_)?bias$|EncDecAttention\.relative_attention_bias")


@dataclass(frozen=True)
class Weight:
    name: str  # as in PyTorch's state dict
    short_name: str  # without the base model's prefix, which a bare encoder's file leaves out
    variable: tf.Variable
    layout: TransposeType

    @classmethod
    def plain(cls, name: str, variable: tf.Variable) -> "Weight":
        return cls(name, name, variable, TransposeType.NO)

    def companion(self, prefix: str, variable: tf.Variable) -> "Weight":
        """A variable of the same shape, such as an optimizer's slot."""
        return Weight(f"{prefix}.{self.name}", f"{prefix}.{self.short_name}", variable, self.layout)

    @property
    def is_vector(self) -> bool:
        """A bias or a LayerNorm's weight. TensorFlow's GPT-2 keeps its biases as matrices of one row."""
        return self.variable.shape.rank == 1 or self.name.endswith(".bias")

    def stored(self) -> np.ndarray:
        """A copy in the stored layout. It need not be contiguous."""
        value = swap_layout(np.asarray(self.variable.numpy()), self.layout)
        # PyTorch's ConvBERT has an axis of length 1 elsewhere in these two.
        if self.name.endswith("key_conv_attn_layer.depthwise.weight"):
            return value.swapaxes(0, 1)
        if self.name.endswith("key_conv_attn_layer.bias"):
            return value[:, None]
        return value[0] if self.is_vector and value.shape[:-1] == (1,) else value

    def restore(self, stored: np.ndarray) -> None:
        value = swap_layout(stored, self.layout).reshape(self.variable.shape)
        self.variable.assign(value.astype(self.variable.dtype.as_numpy_dtype, order="C", copy=False))


def named_weights(model: Any) -> list[Weight]:
    """Some TensorFlow classes carry a pooler, which question answering never uses and PyTorch's classes lack."""
    weights = []
    for variable in model.weights:
        name, layout = pytorch_name(variable.name, variable.shape)
        short_name = _shorten(name, model)
        if not short_name.startswith("pooler."):
            weights.append(Weight(name, short_name, variable, layout))
    return weights


def pytorch_name(tensorflow_name: str, shape: tuple[int, ...]) -> tuple[str, TransposeType]:
    return convert_tf_weight_name_to_pt_weight_name(tensorflow_name, tf_weight_shape=shape)


def swap_layout(value: np.ndarray, layout: TransposeType) -> np.ndarray:
    """Dense and 1-D convolution kernels have their axes reversed between the two frameworks."""
    return value if layout is TransposeType.NO else value.T


def assign_tensors(model: Any, tensors: Mapping[str, np.ndarray], *, source: str, seed: int) -> bool:
    """Sets every weight. Only the head may be missing: it is then drawn from `seed`, and the result is False."""
    found = {_shorten(name, model): value for name, value in tensors.items()}
    weights = named_weights(model)
    missing = [weight for weight in weights if weight.short_name not in found]
    if lost := [weight.name for weight in missing if not weight.name.startswith(HEAD)]:
        raise InputError(
            f"{source} lacks {len(lost)} of the model's weights, such as {lost[0]}. "
            "Check that its config.json and its weights belong together."
        )
    for weight in weights:
        value = found.get(weight.short_name)
        if value is None:
            weight.variable.assign(_new_head(weight.variable.shape, model.config, seed))
            continue
        expected = swap_layout(np.broadcast_to(0, weight.variable.shape), weight.layout)
        if value.squeeze().shape != expected.squeeze().shape:
            raise InputError(
                f"In {source}, {weight.name} has the shape {value.shape}, but config.json calls for {expected.shape}. "
                "Check that the two belong together."
            )
        weight.restore(value)
    return not missing


def unused_tensors(model: Any, tensors: Mapping[str, np.ndarray]) -> list[str]:
    """Those that lie inside the model's own parts, such as a further layer. Another task's head does not count."""
    used = {weight.short_name for weight in named_weights(model)}
    parts = {name.split(".")[0] for name in used}
    unused = {name: short for name in tensors if (short := _shorten(name, model)) not in used}
    return sorted(
        name for name, short in unused.items() if short.split(".")[0] in parts and not _NEVER_READ.search(name)
    )


def _new_head(shape: tf.TensorShape, config: Any, seed: int) -> np.ndarray:
    spread = getattr(config, "initializer_range", 0.02) if shape.rank > 1 else 0
    return np.random.RandomState(seed).normal(0, spread, shape).astype(np.float32)


def weights_digest(model: Any) -> str:
    digest = hashlib.sha256()
    for weight in sorted(named_weights(model), key=lambda weight: weight.name):
        digest.update(weight.variable.numpy().data)
    return digest.hexdigest()


def _shorten(name: str, model: Any) -> str:
    name = name.removeprefix(f"{model.base_model_prefix}.")
    # The first BERT files name LayerNorm's weights as TensorFlow does.
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
