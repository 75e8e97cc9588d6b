"""Moves a program's inputs to the device, and its result back.

TensorFlow starts a copy to a GPU only when all the work that is queued there has ended. So each copy that a program
waits for leaves the device idle, unless it was started some steps before.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.runtime import devices


def as_tensors(arguments: Any) -> Any:
    """Converts a nest's arrays to tensors on the host. Converting on a GPU would wait for it, and hold the GIL."""
    with tf.device("/CPU:0"):
        return tf.nest.map_structure(tf.convert_to_tensor, arguments)


def scalar_reader(dtype: tf.DType) -> Callable[[tf.Tensor], Any]:
    """Returns a function that reads a scalar from the device, waiting only for the work that is queued as it begins.

    An eager read waits for that work, and then again for whatever has been queued meanwhile, so it drains the device.
    """

    def to_host(scalar: tf.Tensor) -> tf.Tensor:
        with tf.device("/CPU:0"):
            return tf.identity(scalar)

    copy = tf.function(to_host, autograph=False).get_concrete_function(tf.TensorSpec([], dtype))
    return lambda scalar: copy(scalar).numpy().item()


@dataclass(frozen=True)
class Layout:
    """Where each of a nest's arrays lies in one buffer of 32-bit words."""

    arrays: tuple[tuple[np.dtype, tuple[int, ...]], ...]  # the type and shape of each
    nest: Any = field(compare=False)

    def unpack(self, words: tf.Tensor) -> Any:
        """Returns the nest. Inside XLA this launches no GPU kernel."""
        parts = tf.split(words, [math.prod(shape) for _, shape in self.arrays])
        tensors = [
            tf.reshape(tf.bitcast(part, dtype), shape) for part, (dtype, shape) in zip(parts, self.arrays, strict=True)
        ]
        return tf.nest.pack_sequence_as(self.nest, tensors)


@dataclass(frozen=True)
class Staged:
    """A nest of 32-bit arrays, on the device as one buffer."""

    layout: Layout
    words: tf.Tensor  # uint32, as TensorFlow keeps int32 tensors on the host

    @classmethod
    def of(cls, nest: Any) -> "Staged":
        """Copies the arrays to the device, and waits for that without holding the GIL."""
        arrays = tf.nest.flatten(nest)
        words = as_tensors(np.concatenate([array.ravel().view(np.uint32) for array in arrays]))
        with tf.device(devices.device_name()):
            return cls(Layout(tuple((array.dtype, array.shape) for array in arrays), nest), tf.identity(words))
