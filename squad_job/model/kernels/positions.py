"""The ways in which positions enter attention: as a rotation, as a reach, or as a term for each distance."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from squad_job.model.kernels.layouts import sizes
from squad_job.model.kernels.operands import to_fp32

MASKED = -1e9
Product = Callable[..., tf.Tensor]  # as `tf.matmul`
# Under "query" or "key", the vectors that those are multiplied by: [heads, 2 * span, depth], of which row `span + n`
# is for a token that lies n places further on. The span is at least the longest window.
Distances = Mapping[str, tf.Tensor]


class Rotation(NamedTuple):
    """Rotary positions. They also shrink queries and keys, so that their products come out scaled."""

    cosines: Any  # [slots, depth / 2]
    sines: Any

    @classmethod
    def at(cls, positions: tf.Tensor, frequencies: np.ndarray, gain: float = 1.0) -> "Rotation":
        angles, scale = to_fp32(positions)[:, None] * frequencies, gain * (2 * len(frequencies)) ** -0.25
        return cls(tf.cos(angles) * scale, tf.sin(angles) * scale)

    def backwards(self) -> "Rotation":
        return Rotation(self.cosines, -self.sines)


def plain_frequencies(depth: int, base: float) -> np.ndarray:
    """Rounded at the same steps as PyTorch's, as a late position multiplies any difference by thousands."""
    return 1 / (base ** (np.arange(0, depth, 2, dtype=np.float32) / np.float32(depth)).astype(float)).astype(np.float32)


class Pattern(NamedTuple):
    """What a layer's attention is like. The queries' weights or a rotation have already scaled its scores."""

    heads: int  # of the queries. Keys and values may have fewer, each of which serves several in a row.
    reach: int | None = None  # A token sees only those that lie at most so many places away.
    distances: Distances = {}  # noqa: RUF012  # It is never changed.
    causal: bool = False  # A token sees none that comes after it.

    def sees(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """[queries, keys], from their places in one window. It is for a pattern that has a reach or is causal."""
        ages = queries[:, None] - keys
        if not self.reach:
            return ages >= 0
        return (ages >= (0 if self.causal else -self.reach)) & (ages <= self.reach)


def with_distances(
    scores: tf.Tensor, query: tf.Tensor, key: tf.Tensor, distances: Distances, matmul: Product
) -> tf.Tensor:
    """Each token is multiplied by the vectors of all distances. Reshaping then lines those up, with no gather."""
    for side, table in distances.items():
        own = query if side == "query" else key
        term = _lined_up(matmul(own, middle(table, sizes(own)[-2]), transpose_b=True))
        scores += to_fp32(term if side == "query" else tf.linalg.matrix_transpose(term))
    return scores


def middle(table: tf.Tensor, width: Any) -> tf.Tensor:
    """Returns the vectors of the distances that a row of this width has."""
    span = sizes(table)[-2] // 2
    return table[..., span - width : span + width, :]


def _lined_up(x: tf.Tensor) -> tf.Tensor:
    """From [..., own, width + other - own] to [..., own, other]. Rows that are one shorter shift by one each."""
    *leading, width, _ = sizes(x)
    in_one_row = tf.reshape(x, [*leading, 2 * width * width])[..., width:]
    return tf.reshape(in_one_row, [*leading, width, 2 * width - 1])[..., :width]
