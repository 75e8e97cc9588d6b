"""Attention over windows that lie end to end, by FlashAttention's method: no score is ever written to memory.

A tile is up to BLOCK tokens of one window. Each program takes one tile of one head, and visits the blocks of that
window which the tile sees or is seen by. Each result has one writer, so no sum depends on timing.

A row of `tiles` holds its window's first slot, its window's length, its own first position and the two words of its
window's dropout key. A token sees `behind` earlier tokens and `ahead` later ones. A `threshold` of 0 turns dropout off.
`gain` is dropout's scale. Queries, keys, values and their gradients are [slots, heads or key_heads, head_dim].
"""

from __future__ import annotations

import triton
import triton.language as tl

from squad_job.model.kernels.gpu.fused.source.arguments import Activations, Float, Floats, Int, Word, Words
from squad_job.model.kernels.gpu.fused.source.dropout import is_kept

# It is finite, so a row that has seen no key yet has weights too. The first real score then scales those to 0.
MASKED = tl.constexpr(-1e30)


@triton.jit
def attend(
    query: Activations, key: Activations, value: Activations, tiles: Words, site: Words,
    attended: Activations, log_sums: Floats,
    slots: Int, heads: Int, key_heads: Int, head_dim: Int, behind: Int, ahead: Int, threshold: Word, gain: Float,
    BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the attended values, and each softmax's logsumexp as [heads, slots]."""
    first, length, start, word0, word1 = _tile(tiles, site)
    head = tl.program_id(1)
    key_head = head // (heads // key_heads)
    queries = start + tl.arange(0, BLOCK)
    q = _load(query, first, queries, length, head, heads, head_dim, HEAD_DIM)

    largest = tl.full([BLOCK], MASKED, tl.float32)
    sums = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    for begin in range(tl.maximum(start - behind, 0), tl.minimum(start + BLOCK + ahead, length), BLOCK):
        keys = begin + tl.arange(0, BLOCK)
        k = _load(key, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)
        v = _load(value, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)
        is_seen = _sees(queries[:, None], keys[None, :], length, behind, ahead)
        scores = tl.where(is_seen, _dot(q, tl.trans(k)), MASKED)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shrink, weights = tl.exp(largest - new_largest), tl.exp(scores - new_largest[:, None])
        largest, sums = new_largest, sums * shrink + tl.sum(weights, 1)
        if threshold > 0:
            indices = (head * length + queries[:, None]) * length + keys[None, :]
            weights = tl.where(is_kept(word0, word1, indices, threshold), weights, 0.0)
        total = total * shrink[:, None] + _dot(weights.to(v.dtype), v)

    _store(attended, total * (gain / sums)[:, None], first, queries, length, head, heads, head_dim, HEAD_DIM)
    tl.store(log_sums + head * slots + first + queries, largest + tl.log(sums), queries < length)


@triton.jit
def query_gradient(
    query: Activations, key: Activations, value: Activations, tiles: Words, site: Words,
    attended: Activations, log_sums: Floats, d_attended: Activations,
    d_query: Activations, row_sums: Floats,
    slots: Int, heads: Int, key_heads: Int, head_dim: Int, behind: Int, ahead: Int, threshold: Word, gain: Float,
    BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the queries' gradient, and each softmax's sum of its weights times their gradients."""
    first, length, start, word0, word1 = _tile(tiles, site)
    head = tl.program_id(1)
    key_head = head // (heads // key_heads)
    queries = start + tl.arange(0, BLOCK)
    q = _load(query, first, queries, length, head, heads, head_dim, HEAD_DIM)
    out = _load(attended, first, queries, length, head, heads, head_dim, HEAD_DIM)
    d_out = _load(d_attended, first, queries, length, head, heads, head_dim, HEAD_DIM)
    log_sum = tl.load(log_sums + head * slots + first + queries, queries < length, 0.0)
    row_sum = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(row_sums + head * slots + first + queries, row_sum, queries < length)

    d_q = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    for begin in range(tl.maximum(start - behind, 0), tl.minimum(start + BLOCK + ahead, length), BLOCK):
        keys = begin + tl.arange(0, BLOCK)
        k = _load(key, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)
        v = _load(value, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)
        is_seen = _sees(queries[:, None], keys[None, :], length, behind, ahead)
        weights = tl.exp(tl.where(is_seen, _dot(q, tl.trans(k)), MASKED) - log_sum[:, None])
        d_weights = _dot(d_out, tl.trans(v))
        if threshold > 0:
            indices = (head * length + queries[:, None]) * length + keys[None, :]
            d_weights = tl.where(is_kept(word0, word1, indices, threshold), d_weights * gain, 0.0)
        d_q += _dot((weights * (d_weights - row_sum[:, None])).to(k.dtype), k)

    _store(d_query, d_q, first, queries, length, head, heads, head_dim, HEAD_DIM)


@triton.jit
def key_and_value_gradients(
    query: Activations, key: Activations, value: Activations, tiles: Words, site: Words,
    row_sums: Floats, log_sums: Floats, d_attended: Activations,
    d_key: Activations, d_value: Activations,
    slots: Int, heads: Int, key_heads: Int, head_dim: Int, behind: Int, ahead: Int, threshold: Word, gain: Float,
    BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of a tile of a key head, from all the heads that it serves. Scores are [keys, queries]."""
    first, length, start, word0, word1 = _tile(tiles, site)
    key_head, group = tl.program_id(1), heads // key_heads
    keys = start + tl.arange(0, BLOCK)
    k = _load(key, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)
    v = _load(value, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)

    d_k = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    d_v = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    for member in range(group):
        head = key_head * group + member
        for begin in range(tl.maximum(start - ahead, 0), tl.minimum(start + BLOCK + behind, length), BLOCK):
            queries = begin + tl.arange(0, BLOCK)
            q = _load(query, first, queries, length, head, heads, head_dim, HEAD_DIM)
            d_out = _load(d_attended, first, queries, length, head, heads, head_dim, HEAD_DIM)
            log_sum = tl.load(log_sums + head * slots + first + queries, queries < length, 0.0)
            row_sum = tl.load(row_sums + head * slots + first + queries, queries < length, 0.0)
            is_seen = _sees(queries[None, :], keys[:, None], length, behind, ahead)
            weights = tl.exp(tl.where(is_seen, _dot(k, tl.trans(q)), MASKED) - log_sum[None, :])
            kept, d_weights = weights, _dot(v, tl.trans(d_out))
            if threshold > 0:
                indices = (head * length + queries[None, :]) * length + keys[:, None]
                keeps = is_kept(word0, word1, indices, threshold)
                kept, d_weights = tl.where(keeps, weights, 0.0), tl.where(keeps, d_weights * gain, 0.0)
            d_v += _dot(kept.to(q.dtype), d_out)
            d_k += _dot((weights * (d_weights - row_sum[None, :])).to(q.dtype), q)

    _store(d_key, d_k, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)
    _store(d_value, d_v * gain, first, keys, length, key_head, key_heads, head_dim, HEAD_DIM)


@triton.jit
def _tile(tiles: tl.tensor, site: tl.tensor) -> tuple[tl.tensor, ...]:
    row = tiles + 5 * tl.program_id(0)
    first, length, start = tl.load(row).to(tl.int32), tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    return first, length, start, tl.load(row + 3) + tl.load(site), tl.load(row + 4) + tl.load(site + 1)


@triton.jit
def _sees(queries: tl.tensor, keys: tl.tensor, length: tl.tensor, behind: tl.tensor, ahead: tl.tensor) -> tl.tensor:
    """Returns the attention mask. A query past the window's end sees keys too, but is all zeros and is never stored."""
    return (keys >= queries - behind) & (keys < tl.minimum(queries + ahead + 1, length))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")  # Otherwise float32 would be rounded to TF32.


@triton.jit
def _load(
    matrix: tl.tensor, first: tl.tensor, positions: tl.tensor, length: tl.tensor,
    head: tl.tensor, heads: tl.tensor, head_dim: tl.tensor, HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reads one head's features at some positions of a window, and gives zeros beyond the window and the head."""
    pointers, exists = _places(matrix, first, positions, length, head, heads, head_dim, HEAD_DIM)
    return tl.load(pointers, exists, 0.0)


@triton.jit
def _store(
    matrix: tl.tensor, block: tl.tensor, first: tl.tensor, positions: tl.tensor, length: tl.tensor,
    head: tl.tensor, heads: tl.tensor, head_dim: tl.tensor, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    pointers, exists = _places(matrix, first, positions, length, head, heads, head_dim, HEAD_DIM)
    tl.store(pointers, block.to(matrix.dtype.element_ty), exists)


@triton.jit
def _places(
    matrix: tl.tensor, first: tl.tensor, positions: tl.tensor, length: tl.tensor,
    head: tl.tensor, heads: tl.tensor, head_dim: tl.tensor, HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    window, features = matrix + (first.to(tl.int64) * heads + head) * head_dim, tl.arange(0, HEAD_DIM)[None, :]
    pointers = window + positions[:, None] * (heads * head_dim) + features
    return pointers, (positions[:, None] < length) & (features < head_dim)
