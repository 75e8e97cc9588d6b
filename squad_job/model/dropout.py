"""Stateless dropout: a mask follows from the pass's key and the site, so there is no random state to save."""

import hashlib
from dataclasses import dataclass

import numpy as np
import tensorflow as tf


def dropout_key(seed: int, update: int, rank: int, micro_batch: int) -> np.ndarray:
    digest = hashlib.sha256(f"{seed} {update} {rank} {micro_batch}".encode()).digest()
    # 30 bits a word leave room to add site and window numbers.
    return (np.frombuffer(digest[:8], "<u4") >> 2).astype(np.int32)


@dataclass(frozen=True)
class DropoutSite:
    seed: tf.Tensor  # [2]
    rate: float

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate)

    def keep(self, shape: tf.Tensor, part: tf.Tensor | int = 0) -> tf.Tensor:
        """A boolean mask. It draws 16 bits a value, as drawing floats takes a large share of a CPU step."""
        size = tf.reduce_prod(shape)
        seed = self.seed + tf.stack([0, part])
        words = tf.random.stateless_uniform([(size + 1) // 2], seed, None, None, tf.int32)
        draws = tf.reshape(tf.bitcast(words, tf.int16), [-1])[:size]
        return tf.reshape(draws >= min(round(self.rate * 2**16) - 2**15, 2**15 - 1), shape)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return x * (tf.cast(self.keep(tf.shape(x)), x.dtype) * self.scale)


class Dropout:
    """The dropout of one forward pass. With no key it is off; `override` replaces every rate of the model."""

    def __init__(self, key: tf.Tensor | None = None, override: float | None = None) -> None:
        self._key = key
        self._override = override
        self._sites = 0

    def next_site(self, rate: float) -> DropoutSite | None:
        rate = rate if self._override is None else self._override
        if self._key is None or not rate:
            return None
        self._sites += 1
        return DropoutSite(self._key + tf.constant([self._sites, 0]), rate)

    def __call__(self, x: tf.Tensor, rate: float) -> tf.Tensor:
        site = self.next_site(rate)
        return site(x) if site else x
