"""Stateless dropout: a mask follows from the pass's key and the site, so there is no random state to save."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

DrawMask = Callable[[tf.Tensor, tf.Tensor, float], tf.Tensor]  # seed [2], size, rate -> [size]
_SIZES = np.array([factor << power for power in range(14, 30) for factor in (2, 3)], np.int32)


def dropout_key(seed: int, update: int, rank: int, micro_batch: int) -> np.ndarray:
    digest = hashlib.sha256(f"{seed} {update} {rank} {micro_batch}".encode()).digest()
    # 30 bits a word leave room to add site and window numbers.
    return (np.frombuffer(digest[:8], "<u4") >> 2).astype(np.int32)


def philox_mask(seed: tf.Tensor, size: tf.Tensor, rate: float) -> tf.Tensor:
    """From TensorFlow's own generator, which every device has a kernel for."""
    words = tf.random.stateless_uniform([(size + 1) // 2], seed, None, None, tf.int32)
    draws = tf.reshape(tf.bitcast(words, tf.int16), [-1])[:size]
    return tf.cast(draws >= min(round(rate * 2**16) - 2**15, 2**15 - 1), tf.float32) * (1 / (1 - rate))


def hashed_mask(seed: tf.Tensor, size: tf.Tensor, rate: float, *, xla: bool) -> tf.Tensor:
    """From a hash of each value's index. As one XLA loop, it takes a CPU under a third of Philox's time."""
    key = tf.random.stateless_uniform([2], seed, None, None, tf.int32)
    if not xla:
        return _hash_indices(key, size, rate)
    # XLA compiles once for each size. The sizes step by a half or a third, and the surplus is cut off.
    return _compiled_hash(key, tf.reduce_min(tf.where(size <= _SIZES, _SIZES, tf.maximum(size, _SIZES[-1]))), rate)[
        :size
    ]


def _hash_indices(key: tf.Tensor, size: tf.Tensor, rate: float) -> tf.Tensor:
    """The rounds of Chris Wellons's triple32 hash. With two, values at some distances are measurably correlated."""
    first, second = tf.unstack(tf.bitcast(key, tf.uint32))
    x = tf.bitcast(tf.range(size), tf.uint32) + first
    x = (x ^ tf.bitwise.right_shift(x, 17)) * 0xED5AD4BB + second
    x = (x ^ tf.bitwise.right_shift(x, 11)) * 0xAC4C1B51
    x = (x ^ tf.bitwise.right_shift(x, 15)) * 0x31848BAB
    return tf.where(tf.bitcast(x, tf.int32) >= int(rate * 2**32) - 2**31, 1 / (1 - rate), 0.0)


_compiled_hash = tf.function(_hash_indices, jit_compile=True, autograph=False, reduce_retracing=True)


@dataclass(frozen=True)
class DropoutSite:
    seed: tf.Tensor  # [2]
    rate: float
    draw: DrawMask

    def mask(self, like: tf.Tensor, part: tf.Tensor | int = 0) -> tf.Tensor:
        """0 where a value is dropped, and the scale that keeps the mean elsewhere."""
        return tf.reshape(self.draw(self.seed + tf.stack([0, part]), tf.size(like), self.rate), tf.shape(like))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return x * self.mask(x)


class Dropout:
    """The dropout of one forward pass. With no key it is off; `override` replaces every rate of the model."""

    def __init__(
        self, key: tf.Tensor | None = None, override: float | None = None, draw: DrawMask = philox_mask
    ) -> None:
        self._key = key
        self._override = override
        self._draw = draw
        self._sites = 0

    def next_site(self, rate: float) -> DropoutSite | None:
        rate = rate if self._override is None else self._override
        if self._key is None or not rate:
            return None
        self._sites += 1
        return DropoutSite(self._key + tf.constant([self._sites, 0]), rate, self._draw)

    def __call__(self, x: tf.Tensor, rate: float) -> tf.Tensor:
        site = self.next_site(rate)
        return site(x) if site else x
