"""The `gpu` back end's blocks that are Triton kernels: attention over windows that lie end to end, and the norms."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.dropout import DropoutSite, Mask, threshold, unsigned
from squad_job.model.kernels.gpu.fused import variants
from squad_job.model.kernels.gpu.fused.launch import Scalar, launch
from squad_job.model.kernels.gpu.kernels import GpuKernels, or_zeros
from squad_job.model.kernels.gradients import WithGradient, custom_gradient
from squad_job.model.kernels.layouts import Flat, Windows
from squad_job.model.kernels.operands import DTYPES, Norm, Pair
from squad_job.model.kernels.positions import Pattern

_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
_UNLIMITED = 1 << 30  # the radius that stands for no sliding window
# A program of the norm's gradient takes at least so many rows, as each program also writes three rows of partial sums.
_ROWS_A_PROGRAM, _MOST_PROGRAMS = 16, 512


class FusedKernels(GpuKernels):
    """The blocks for `Flat` windows with static shapes. Any slots after the last window are filler."""

    def attend(self, qkv: Sequence[tf.Tensor], windows: Windows, pattern: Pattern) -> tf.Tensor:
        """Runs flash attention in Triton over windows that lie end to end: one kernel forward, and two backward."""
        assert isinstance(windows, Flat) and windows.key_tokens is None and not pattern.relative_bias
        slots, heads, head_dim = qkv[0].shape[0], pattern.heads, qkv[0].shape[1] // pattern.heads
        key_heads, radius = qkv[1].shape[1] // head_dim, pattern.sliding_radius or _UNLIMITED
        forward, for_query, for_key_and_value = (
            variants.for_attention(kernel, _PRECISIONS[self.dtype], head_dim) for kernel in variants.ATTENTION_KERNELS
        )
        offset, *dropout = _dropout_arguments(pattern.dropout)
        scalars = [slots, heads, key_heads, head_dim, radius, 0 if pattern.causal else radius, *dropout]
        by_head = tf.TensorSpec([heads, slots])

        @custom_gradient
        def attended(*qkv: tf.Tensor) -> WithGradient:
            def run(variant: variants.Variant, heads: int, extra: list[tf.Tensor], outputs: list[Any]) -> list[Any]:
                tiles = tiles_of(windows, slots, variant.rows)  # XLA makes one table for all the layers.
                return launch(variant, (tiles.shape[0], heads), [*qkv, tiles, offset, *extra], outputs, scalars)

            like_query, *like_key_and_value = map(_spec_of, qkv)
            result, log_sums = run(forward, heads, [], [like_query, by_head])

            def gradient(d_result: tf.Tensor) -> tuple[tf.Tensor, ...]:
                d_result = tf.ensure_shape(tf.convert_to_tensor(d_result), result.shape)  # A gather's is sparse.
                d_query, row_sums = run(for_query, heads, [result, log_sums, d_result], [like_query, by_head])
                return d_query, *run(for_key_and_value, key_heads, [row_sums, log_sums, d_result], like_key_and_value)

            return result, gradient

        return attended(*map(self.downcast, qkv))

    def add_and_normalize(
        self, x: tf.Tensor, weights: Pair, mask: Mask | None, residual: tf.Tensor, norm: Norm
    ) -> tf.Tensor:
        if residual.shape[-1] > variants.WIDTHS[-1]:
            return super().add_and_normalize(x, weights, mask, residual, norm)
        return self.end_branch(self.matmul(x, weights[0]), weights[1], mask, self.downcast(residual), norm)[0]

    def add_and_prenorm(self, residual: tf.Tensor, last_branch: tf.Tensor, norm: Norm) -> Pair:
        if residual.shape[-1] > variants.WIDTHS[-1]:
            return super().add_and_prenorm(residual, last_branch, norm)
        normalized, total = self.end_branch(last_branch, None, None, residual, norm, gives_total=True)
        return total, normalized

    def end_branch(
        self,
        branch: tf.Tensor,
        bias: tf.Tensor | None,
        mask: Mask | None,
        residual: tf.Tensor,
        norm: Norm,
        *,
        gives_total: bool = False,
    ) -> list[tf.Tensor]:
        """Returns the norm of dropout(branch + bias) + residual, and if asked, that sum in the residual's type."""
        slots, features = residual.shape
        forward, backward = (
            variants.for_norm(kernel, _PRECISIONS[self.dtype], _PRECISIONS[residual.dtype], features)
            for kernel in variants.NORM_KERNELS
        )
        offset, *dropout = _dropout_arguments(mask.site if mask else None)
        scalars = [slots, features, norm.centered, float(norm.epsilon), *dropout]
        in_compute_dtype = tf.TensorSpec(residual.shape, self.dtype)
        programs = min(-(-slots // _ROWS_A_PROGRAM), _MOST_PROGRAMS)

        def for_dropout() -> list[tf.Tensor]:  # each token's dropout key (unread with no mask), and the layer's offset
            return [mask.keys + unsigned(mask.positions[:, None] * [features, 0]) if mask else offset, offset]

        @custom_gradient
        def normalized(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
            grid, scale = (-(-slots // forward.rows), 1), inputs[3]
            total, y = launch(forward, grid, [*inputs, *for_dropout()], [_spec_of(residual), in_compute_dtype], scalars)

            def gradient(dy: tf.Tensor, d_total: tf.Tensor | None = None) -> tuple[tf.Tensor, ...]:
                given = [tf.ensure_shape(each, total.shape) for each in (dy, total if d_total is None else d_total)]
                outputs = [in_compute_dtype, _spec_of(total), tf.TensorSpec([programs, 3, features])]
                buffers, constants = [total, scale, *for_dropout(), *given], [*scalars, d_total is not None]
                d_branch, d_residual, sums = launch(backward, (programs, 1), buffers, outputs, constants)
                d_bias, d_scale, d_shift = tf.unstack(tf.reduce_sum(sums, 0))
                return d_branch, d_bias, d_residual, d_scale, d_shift

            return [y, total] if gives_total else [y], gradient

        bias, shift = or_zeros(bias, branch), or_zeros(norm.bias, branch)
        return tf.nest.flatten(normalized(self.downcast(branch), bias, residual, norm.scale, shift))


def tiles_of(windows: Flat, slots: int, size: int) -> tf.Tensor:
    """Returns the attention kernels' table of tiles, [tiles, 5], whose length does not depend on the windows' lengths.

    After the windows' tiles, each tile of filler is a window of its own, so that every output row is written.
    Each tile has its window's first token and length, its own offset in that window, and the two-word dropout key.
    """
    lengths = windows.lengths
    counts = (lengths + size - 1) // size
    ends, numbers = tf.cumsum(counts), tf.range(-(-slots // size) + lengths.shape[0])
    is_in = (ends - counts <= numbers[:, None]) & (numbers[:, None] < ends)  # [tiles, windows]
    keys = tf.unstack(tf.bitcast(windows.keys, tf.int32), axis=1)
    per_window = tf.stack([tf.cumsum(lengths, exclusive=True), lengths, ends - counts, *keys])
    first, length, first_tile, *key = tf.unstack(tf.reduce_sum(tf.where(is_in, per_window[:, None], 0), 2))
    filler = tf.reduce_sum(lengths) + (numbers - ends[-1]) * size
    real = tf.stack([first, length, (numbers - first_tile) * size, *key], 1)
    spare = tf.pad(tf.stack([filler, tf.clip_by_value(slots - filler, 0, size)], 1), [[0, 0], [0, 3]])
    return tf.bitcast(tf.where(numbers[:, None] < ends[-1], real, spare), tf.uint32)


def _dropout_arguments(site: DropoutSite | None) -> tuple[tf.Tensor, Scalar, Scalar]:
    """Returns a kernel's `site`, `threshold` and `gain`."""
    return (site.offset, threshold(site.rate), 1 / (1 - site.rate)) if site else (tf.zeros([2], tf.uint32), 0, 1.0)


def _spec_of(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)
