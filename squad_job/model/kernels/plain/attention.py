"""The `plain` back end's attention, within the rows of a grid or over windows that lie end to end.

`head_by_head` and `block_by_block` keep no scores: the backward pass computes them again. With a short sliding window,
only the scores near the diagonal are computed.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from squad_job.model.kernels.dropout import DropoutSite, unsigned
from squad_job.model.kernels.gradients import WithGradient, custom_gradient, gradients_of
from squad_job.model.kernels.layouts import Flat, Rows, sizes
from squad_job.model.kernels.operands import to_fp32
from squad_job.model.kernels.positions import MASKED, Pattern, with_relative_bias

if TYPE_CHECKING:
    from squad_job.model.kernels.plain.kernels import Kernels


_BLOCK = 256  # queries at a time, in `block_by_block`


def all_heads(kernels: "Kernels", qkv: Sequence[tf.Tensor], rows: Rows, pattern: Pattern) -> tf.Tensor:
    """Attends with all heads at once. q, k, v and the result are [width * rows, features], padding included."""
    by_head, heads = _to_heads(qkv, pattern.heads, rows), tf.range(pattern.heads)
    return _to_slots(_attend(kernels, by_head, heads, rows, _additive_mask(rows, pattern), pattern))


def head_by_head(kernels: "Kernels", qkv: Sequence[tf.Tensor], rows: Rows, pattern: Pattern) -> tf.Tensor:
    """Computes the same as `all_heads`, but holds only one head's scores at a time."""
    bias = _additive_mask(rows, pattern)

    def attend(head: tf.Tensor, *operands: tf.Tensor) -> tf.Tensor:  # one head's q, k, v and any relative bias tables
        head_pattern = pattern._replace(relative_bias=dict(zip(pattern.relative_bias, operands[3:], strict=True)))
        return kernels.downcast(_attend(kernels, operands[:3], head[None], rows, bias, head_pattern))

    @custom_gradient
    def attend_to_all(*inputs: tf.Tensor) -> WithGradient:
        def gradient(d_attended: tf.Tensor) -> list[tf.Tensor]:
            def backward(head: tf.Tensor, d_out: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
                return gradients_of(lambda *operands: attend(head, *operands), operands, d_out)

            return _for_each_head(backward, [d_attended, *inputs], like=inputs)

        return _for_each_head(lambda *operands: [attend(*operands)], inputs, like=inputs[:1])[0], gradient

    by_head = kernels.rearranged(lambda *xs: _to_heads(xs, pattern.heads, rows), *map(kernels.downcast, qkv))
    return kernels.rearranged(_to_slots, attend_to_all(*by_head, *pattern.relative_bias.values()))


def _for_each_head(
    function: Callable[..., list[tf.Tensor]], inputs: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Calls `function(head, *its inputs)` in a loop, and stacks the results, which have the shapes of `like`."""

    @tf.autograph.experimental.do_not_convert  # Run eagerly, `map_fn` would rewrite all that this calls.
    def step(one_head: list[tf.Tensor]) -> list[tf.Tensor]:
        return [result[0] for result in function(one_head[0], *(x[None] for x in one_head[1:]))]

    elements, types = [tf.range(like[0].shape[0]), *inputs], [x.dtype for x in like]
    results = tf.map_fn(step, elements, fn_output_signature=types, parallel_iterations=1)
    return [tf.ensure_shape(result, x.shape) for result, x in zip(results, like, strict=True)]


def _to_heads(qkv: Sequence[tf.Tensor], heads: int, rows: Rows) -> list[tf.Tensor]:
    """Reshapes q, k and v to [heads, rows, width, head_dim], repeating each key head for its query heads."""
    (count, width), head_dim = sizes(rows.segments), qkv[0].shape[-1] // heads

    def to_heads(x: tf.Tensor) -> tf.Tensor:
        x_heads = x.shape[-1] // head_dim
        by_head = tf.transpose(tf.reshape(x, [width, count, x_heads, head_dim]), [2, 1, 0, 3])
        if x_heads == heads:
            return by_head
        return tf.reshape(tf.stack([by_head] * (heads // x_heads), 1), [heads, count, width, head_dim])

    return list(map(to_heads, qkv))


def _to_slots(attended: tf.Tensor) -> tf.Tensor:  # [heads, rows, width, head_dim] -> [width * rows, hidden]
    return tf.reshape(tf.transpose(attended, [2, 1, 0, 3]), [-1, attended.shape[0] * attended.shape[-1]])


def _attend(
    kernels: "Kernels", qkv: Sequence[tf.Tensor], heads: tf.Tensor, rows: Rows, bias: tf.Tensor, pattern: Pattern
) -> tf.Tensor:
    """Attends over [heads, rows, width, head_dim]. With a sliding window, a block of queries meets three of keys."""
    (query, key, value), (head_count, count, width, head_dim) = qkv, sizes(qkv[0])
    if block := _block_size(rows, pattern):
        query, key, value = _in_blocks(query, block, 2), _around(key, block, 2), _around(value, block, 2)
    tables = {side: table[:, None] for side, table in pattern.relative_bias.items()}
    scores = to_fp32(kernels.matmul(query, key, transpose_b=True))
    scores = with_relative_bias(scores, query, key, tables, kernels.matmul)
    weights = tf.nn.softmax(scores + bias)
    if pattern.dropout:
        weights *= _dropout_mask(pattern.dropout, heads, rows, block)
    attended = kernels.matmul(weights, value)
    return tf.reshape(attended, [head_count, count, -1, head_dim])[:, :, :width] if block else attended


def _block_size(rows: Rows, pattern: Pattern) -> int | None:
    """Returns the sliding window's radius as the block size, or None if whole rows should be attended at once."""
    width = rows.segments.shape[1]
    if not pattern.sliding_radius or pattern.relative_bias or (width and width <= 3 * pattern.sliding_radius):
        return None
    return pattern.sliding_radius


def attention_mask(segments: tf.Tensor, pattern: Pattern) -> tf.Tensor:  # [rows, width, width]
    in_own_window, columns = segments[:, :, None] == segments[:, None], tf.range(sizes(segments)[1])
    return in_own_window & pattern.sees(columns, columns) if pattern.sliding_radius or pattern.causal else in_own_window


def _additive_mask(rows: Rows, pattern: Pattern) -> tf.Tensor:
    """Returns 0 where a query may see a key, and `MASKED` elsewhere, to be added to the scores."""
    if not (block := _block_size(rows, pattern)):
        return tf.where(attention_mask(rows.segments, pattern), 0.0, MASKED)
    queries, keys = _in_blocks(rows.segments + 1, block, 1), _around(rows.segments + 1, block, 1)  # 0 beyond the row
    is_near = pattern.sees(tf.range(block), tf.range(-block, 2 * block))
    return tf.where((queries[..., None] == keys[:, :, None]) & is_near, 0.0, MASKED)


def _dropout_mask(site: DropoutSite, heads: tf.Tensor, rows: Rows, block: int | None) -> tf.Tensor:
    """Draws the attention weights' dropout mask. A query's indices start at its first key, even in another window."""
    columns, keys = tf.range(sizes(rows.positions)[1]), rows.keys
    starts = (heads[:, None, None] * rows.lengths + rows.positions) * rows.lengths + rows.positions
    starts -= columns % block + block if block else columns
    if block:
        starts, columns = _in_blocks(starts, block, 2), tf.range(3 * block)
        keys = tf.bitcast(_in_blocks(tf.bitcast(keys, tf.int32), block, 1), tf.uint32)
    return site.mask(keys[..., None, :], unsigned(starts)[..., None] + unsigned(columns))


def _in_blocks(x: tf.Tensor, size: int, axis: int, margin: int = 0) -> tf.Tensor:
    """Splits an axis into [blocks, size], with zeros to fill the last, and `margin` blocks of zeros at each end."""
    shape: list[Any] = sizes(x)
    blocks = (shape[axis] + size - 1) // size
    padding = [margin * size, (blocks + margin) * size - shape[axis]]
    padded = tf.pad(x, [padding if n == axis else [0, 0] for n in range(len(shape))])
    return tf.reshape(padded, [*shape[:axis], blocks + 2 * margin, size, *shape[axis + 1 :]])


def _around(x: tf.Tensor, size: int, axis: int) -> tf.Tensor:
    """Splits an axis into [blocks, 3 * size], so that each block lies between its two neighbours."""
    blocks, before = _in_blocks(x, size, axis, margin=1), [slice(None)] * axis
    return tf.concat([blocks[(*before, part)] for part in (slice(-2), slice(1, -1), slice(2, None))], axis + 1)


def block_by_block(qkv: Sequence[tf.Tensor], flat: Flat, pattern: Pattern) -> tf.Tensor:
    """Attends over [tokens, features] in float32, a block of queries at a time, so memory is linear in the length."""
    tables = pattern.relative_bias
    size = tf.maximum(flat.longest, 1) if tables else _BLOCK  # The relative position bias needs whole windows.
    by_window = tf.ragged.range(flat.key_counts - flat.query_counts, flat.key_counts, size, row_splits_dtype=tf.int32)
    windows, starts = by_window.value_rowids(), by_window.values
    firsts = tf.cumsum(flat.key_counts, exclusive=True)

    def positions(block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the positions of the block's queries, and of the keys that any of them may see."""
        start, key_count = starts[block], flat.key_counts[windows[block]]
        end, radius = tf.minimum(start + size, key_count), pattern.sliding_radius or key_count
        last = end if pattern.causal else tf.minimum(end + radius, key_count)
        return tf.range(start, end), tf.range(tf.maximum(start - radius, 0), last)

    def tokens(block: tf.Tensor) -> list[tf.Tensor]:
        """Returns the block's row indices into the queries, the keys and the values."""
        slots = (firsts[windows[block]] + each for each in positions(block))
        queries, keys = (each if flat.key_tokens is None else tf.gather(flat.key_tokens, each) for each in slots)
        return [queries, keys, keys]

    def attend(block: tf.Tensor, *args: tf.Tensor) -> tf.Tensor:  # the block's q, k, v and any relative bias tables
        (queries, keys), window = positions(block), windows[block]
        query, key, value = (_by_head(x, pattern.heads, args[0].shape[-1]) for x in args[:3])
        bias_tables = dict(zip(tables, args[3:], strict=True))
        scores = with_relative_bias(tf.matmul(query, key, transpose_b=True), query, key, bias_tables, tf.matmul)
        if pattern.sliding_radius or pattern.causal:
            scores = tf.where(pattern.sees(queries, keys), scores, MASKED)
        weights = tf.nn.softmax(scores)
        if site := pattern.dropout:
            rows = (tf.range(pattern.heads)[:, None] * flat.lengths[window] + queries) * flat.lengths[window]
            weights *= site.mask(flat.keys[window], unsigned(rows[..., None] + keys))
        return tf.reshape(tf.transpose(tf.matmul(weights, value), [1, 0, 2]), [-1, args[0].shape[-1]])

    def loop(step: Any, start: Any) -> Any:
        def body(block: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
            return block + 1, step(block, state)

        return tf.while_loop(lambda block, _: block < tf.size(windows), body, (0, start), parallel_iterations=4)[1]

    @custom_gradient
    def attend_to_all(*inputs: tf.Tensor) -> WithGradient:
        def gathered(block: tf.Tensor) -> list[tf.Tensor]:
            return [*map(tf.gather, inputs[:3], tokens(block)), *inputs[3:]]

        def forward(block: tf.Tensor, attended: tf.Tensor) -> tf.Tensor:
            return _added_to_rows(attended, tokens(block)[0], attend(block, *gathered(block)))

        def gradient(d_attended: tf.Tensor) -> list[tf.Tensor]:
            def backward(block: tf.Tensor, sums: list[tf.Tensor]) -> list[tf.Tensor]:
                rows = tokens(block)
                found = gradients_of(lambda *xs: attend(block, *xs), gathered(block), tf.gather(d_attended, rows[0]))
                d_tables = (tf.ensure_shape(a + b, a.shape) for a, b in zip(sums[3:], found[3:], strict=True))
                return [*map(_added_to_rows, sums[:3], rows, found[:3]), *d_tables]

            d_attended = tf.convert_to_tensor(d_attended)  # After a gather, it is sparse.
            return loop(backward, list(map(tf.zeros_like, inputs)))

        return loop(forward, tf.zeros_like(inputs[0])), gradient

    return attend_to_all(*map(to_fp32, (*qkv, *tables.values())))


def _by_head(x: tf.Tensor, heads: int, hidden: int) -> tf.Tensor:
    """Reshapes [tokens, features] to [heads, tokens, head_dim], repeating each key head for its query heads."""
    head_dim = hidden // heads
    by_head = tf.transpose(tf.reshape(x, [-1, x.shape[-1] // head_dim, head_dim]), [1, 0, 2])
    return tf.reshape(tf.stack([by_head] * (hidden // x.shape[-1]), 1), [heads, -1, head_dim])


def _added_to_rows(x: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_add(x, rows[:, None], values)
