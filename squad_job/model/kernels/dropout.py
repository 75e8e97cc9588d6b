"""Stateless dropout. A mask is a hash of the window's key, the site's number and a value's index in its window.

A site is one dropout layer of the forward pass. The mask is the same on any rank, in any micro-batch and in any layout.
It is also cheap to recompute, so a compiled step stores none.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

KEYS_SPEC = tf.TensorSpec([None, 2], tf.uint32)  # one key for each window
# Odd, and far from simple fractions of 2**32, so that different sites hash ranges that lie far apart.
_SITE_STEPS = (0x9E3779B1, 0x7FEB352D)
# XLA compiles once for each size, so sizes are rounded up to one of these, and the surplus is sliced off.
_SIZES = np.array([factor << power for power in range(5, 30) for factor in (2, 3)], np.int32)


def unsigned(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.uint32)


def threshold(rate: float) -> int:
    """Returns the smallest hash at which a value is kept."""
    return int(rate * 2**32)


def _mask(key0: tf.Tensor, key1: tf.Tensor, indices: tf.Tensor, rate: float) -> tf.Tensor:
    """Hashes the indices into a mask, by Chris Wellons's triple32. Two rounds would leave measurable correlations."""
    x = key0 + indices
    x = (x ^ tf.bitwise.right_shift(x, 17)) * 0xED5AD4BB + key1
    x = (x ^ tf.bitwise.right_shift(x, 11)) * 0xAC4C1B51
    x = (x ^ tf.bitwise.right_shift(x, 15)) * 0x31848BAB
    return tf.where(x >= threshold(rate), 1 / (1 - rate), 0.0)


def _rows_of_masks(key0: tf.Tensor, key1: tf.Tensor, columns: tf.Tensor, rate: float) -> tf.Tensor:
    return _mask(key0[:, None], key1[:, None], unsigned(tf.range(columns)), rate)


_compiled_rows = tf.function(_rows_of_masks, jit_compile=True, autograph=False, reduce_retracing=True)


def _rounded_up(size: tf.Tensor) -> tf.Tensor:
    with tf.device("/CPU:0"):  # It is a shape, which the host would have to wait for a GPU to send back.
        return tf.reduce_min(tf.where(size <= _SIZES, _SIZES, tf.maximum(size, _SIZES[-1])))


@dataclass(frozen=True)
class DropoutSite:
    """One dropout layer. Its masks are 0 where a value is dropped, and 1 / (1 - rate) elsewhere.

    A window's activations are indexed in the order [position, feature], and its attention weights in the order
    [head, query, key], over the window's own length. The mask at padding is arbitrary.
    """

    offset: tf.Tensor  # [2], added to a window's key
    rate: float
    own_program: bool  # Compile the mask alone with XLA, for a stock model whose step is not compiled.

    def mask(self, keys: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """Returns the mask at `indices`, which broadcast against the leading axes of `keys` [..., 2]."""
        key0, key1 = tf.unstack(keys + self.offset, 2, axis=-1)
        return _mask(key0, key1, indices, self.rate)

    def rows(self, keys: tf.Tensor, starts: tf.Tensor, columns: tf.Tensor | int) -> tf.Tensor:
        """Returns a mask [rows, columns], whose row n has `keys[n]` and consecutive indices from `starts[n]`."""
        key0, key1 = tf.unstack(keys + self.offset, 2, axis=-1)
        key0 += unsigned(starts)
        if not self.own_program:
            return _rows_of_masks(key0, key1, columns, self.rate)
        rows = tf.size(key0)
        if key0.shape != [1]:
            key0, key1 = (tf.pad(each, [[0, _rounded_up(rows) - rows]]) for each in (key0, key1))
        # Slicing off a tensor's end costs nothing, whereas slicing each of its rows is a copy.
        if isinstance(columns, int):
            return _compiled_rows(key0, key1, tf.constant(columns), self.rate)[:rows]
        masks = _compiled_rows(key0, key1, _rounded_up(columns), self.rate)
        return tf.reshape(masks, [-1])[:columns][None] if key0.shape == [1] else masks[:rows, :columns]


class Mask(NamedTuple):
    """What is needed to draw one dropout layer's mask for [slots, features]. A slot is a token or padding."""

    site: DropoutSite
    keys: tf.Tensor  # [slots, 2]: the key of each slot's window
    positions: tf.Tensor  # [slots]

    def values(self, features: int) -> tf.Tensor:
        return self.site.rows(self.keys, self.positions * features, features)


@dataclass
class Dropout:
    """The dropout of one forward pass, which numbers its sites as it meets them. With no keys it is off."""

    keys: tf.Tensor | None = None  # [windows, 2]
    override: float | None = None  # replaces every rate of the model
    own_program: bool = False
    sites_taken: tf.Tensor | int = 0
    update_key: tf.Tensor | None = None  # [2]: one key for the whole update, for a tensor that all windows share

    def next_site(self, rate: float) -> DropoutSite | None:
        """Numbers the forward pass's next dropout layer, and returns it, or None if it drops nothing."""
        self.sites_taken += 1
        rate = rate if self.override is None else self.override
        if self.keys is None or not rate:
            return None
        return DropoutSite(unsigned(self.sites_taken) * tf.constant(_SITE_STEPS, tf.uint32), rate, self.own_program)

    def drop_shared(self, x: tf.Tensor, rate: float) -> tf.Tensor:
        """Applies the next site's dropout to a matrix that all windows share."""
        if not (site := self.next_site(rate)):
            return x
        key = tf.zeros([2], tf.uint32) if self.update_key is None else self.update_key
        return x * tf.reshape(site.rows(key[None], tf.zeros([1], tf.int32), x.shape.num_elements()), x.shape)
