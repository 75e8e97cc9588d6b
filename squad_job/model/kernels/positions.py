"""The ways in which positions enter attention: rotary embeddings, a sliding window, or a relative position bias."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from squad_job.model.kernels.dropout import DropoutSite
from squad_job.model.kernels.layouts import sizes
from squad_job.model.kernels.operands import to_fp32

MASKED = -1e9
Product = Callable[..., tf.Tensor]  # as `tf.matmul`
# DeBERTa's relative position bias. Under "query" or "key" is the table [heads, 2 * span, head_dim] which that side is
# multiplied by. Row `span + n` is for another token n positions later. The span is at least the longest window.
RelativeBias = Mapping[str, tf.Tensor]


class Rotation(NamedTuple):
    """Rotary position embeddings (RoPE). They also scale queries and keys, so that the scores need no scaling."""

    cosines: Any  # [slots, head_dim / 2]
    sines: Any

    @classmethod
    def at(cls, positions: tf.Tensor, frequencies: np.ndarray, gain: float = 1.0) -> "Rotation":
        angles, scale = to_fp32(positions)[:, None] * frequencies, gain * (2 * len(frequencies)) ** -0.25
        return cls(tf.cos(angles) * scale, tf.sin(angles) * scale)

    def backwards(self) -> "Rotation":  # the inverse rotation, for the gradient
        return Rotation(self.cosines, -self.sines)


def rope_frequencies(head_dim: int, base: float) -> np.ndarray:
    """Returns RoPE's inverse frequencies, rounded as in PyTorch: a late position multiplies an error by thousands."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return 1 / (base ** exponents.astype(float)).astype(np.float32)


class Pattern(NamedTuple):
    """How a layer attends. It applies no scale to the scores: the query's weights or a `Rotation` must have done so."""

    heads: int  # Query heads. Keys and values may have fewer, each of which serves consecutive query heads.
    sliding_radius: int | None = None  # A sliding window: a token sees so many on each side, besides itself.
    relative_bias: RelativeBias = {}  # noqa: RUF012  # It is never changed.
    causal: bool = False  # A token sees none that comes after it.
    dropout: DropoutSite | None = None  # of the attention weights

    def sees(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """Returns a mask [queries, keys] from positions in one window. The pattern must be sliding or causal."""
        distances = queries[:, None] - keys
        if not self.sliding_radius:
            return distances >= 0
        return (distances >= (0 if self.causal else -self.sliding_radius)) & (distances <= self.sliding_radius)


def with_relative_bias(
    scores: tf.Tensor, query: tf.Tensor, key: tf.Tensor, tables: RelativeBias, matmul: Product
) -> tf.Tensor:
    """Adds the relative position bias to scores [..., width, width], by a matmul and a shift, with no gather."""
    for side, table in tables.items():
        content = query if side == "query" else key
        term = _relative_shift(matmul(content, central_rows(table, sizes(content)[-2]), transpose_b=True))
        scores += to_fp32(term if side == "query" else tf.linalg.matrix_transpose(term))
    return scores


def central_rows(table: tf.Tensor, width: Any) -> tf.Tensor:
    """Returns the table's 2 * width rows for the relative positions from -width to width - 1."""
    span = sizes(table)[-2] // 2
    return table[..., span - width : span + width, :]


def _relative_shift(x: tf.Tensor) -> tf.Tensor:
    """Reindexes [..., i, width + j - i] as [..., i, j], for tokens i and j, by reshaping to rows one shorter."""
    *leading, width, _ = sizes(x)
    in_one_row = tf.reshape(x, [*leading, 2 * width * width])[..., width:]
    return tf.reshape(in_one_row, [*leading, width, 2 * width - 1])[..., :width]
