"""The blocks for a step that XLA compiles whole.

Such a step is limited by memory bandwidth. So the tensors between blocks are in the compute dtype, the backward pass
recomputes whatever is cheap, and optimization barriers stand where XLA would otherwise store float32.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from squad_job.model.kernels.dropout import Mask
from squad_job.model.kernels.gpu.attention import attend_in_rows
from squad_job.model.kernels.gradients import WithGradient, custom_gradient, gradients_of
from squad_job.model.kernels.layouts import Rows, Windows
from squad_job.model.kernels.operands import Activation, Adapted, Norm, Pair, tanh_gelu, to_fp32
from squad_job.model.kernels.plain.kernels import Kernels, row_mean, split_like
from squad_job.model.kernels.positions import Pattern, Rotation


class GpuKernels(Kernels):
    def dense_and_activate(self, x: tf.Tensor, weights: Pair, activation: Activation) -> tf.Tensor:
        """Returns activation(x @ W + b). `self.stored` casts to the compute dtype, and makes XLA write to memory."""

        @custom_gradient
        def activated(x: tf.Tensor, bias: tf.Tensor) -> WithGradient:
            x = tf.nn.bias_add(x, self.downcast(bias))

            def gradient(dy: tf.Tensor) -> Pair:
                dx = self.downcast(gradients_of(activation, [to_fp32(*self.behind_barrier(x))], to_fp32(dy))[0])
                # The maximum changes no number. It keeps XLA from writing dx as float32 for a second pass to sum.
                return self.stored(dx), tf.reduce_sum(to_fp32(tf.maximum(dx, dx.dtype.min)), 0)

            return self.stored(activation(x if activation is tanh_gelu else to_fp32(x))), gradient

        y = self.matmul(x, weights[0])
        return activated(y, or_zeros(weights[1], y))

    def gated(self, x: tf.Tensor, projections: Sequence[Pair], activation: Activation) -> tf.Tensor:
        def gate(*results: tf.Tensor) -> tf.Tensor:
            return self._gate(activation, *(results if len(results) == 2 else tf.split(results[0], 2, 1)))

        return self.recomputed(gate, *(self.dense(x, each) for each in projections))

    def drop(self, x: tf.Tensor, mask: Mask | None) -> tf.Tensor:
        return tf.cast(custom_gradient(lambda x: self._dropped(x, mask))(to_fp32(x)), x.dtype) if mask else x

    def normalize(self, x: tf.Tensor, norm: Norm) -> tf.Tensor:
        return self.recomputed(super().normalize, x, norm)

    def normalize_and_drop(self, x: tf.Tensor, norm: Norm, mask: Mask | None) -> tf.Tensor:
        @custom_gradient
        def normalized(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> WithGradient:
            y, norm_gradient = self._norm(x, norm._replace(scale=gamma, bias=beta))
            y, mask_gradient = self._dropped(y, mask)

            def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
                dx, affine_grads = norm_gradient(mask_gradient(to_fp32(dy)))
                return dx, *self.column_sums(*affine_grads)

            return self.stored(y), gradient

        return normalized(to_fp32(x), norm.scale, or_zeros(norm.bias, x))

    def add_and_normalize(
        self, x: tf.Tensor, weights: Pair, mask: Mask | None, residual: tf.Tensor, norm: Norm
    ) -> tf.Tensor:
        """Returns norm(dropout(dense(x)) + residual). `self.stored` marks what XLA writes, in the compute dtype."""

        @custom_gradient
        def normalized(x: tf.Tensor, residual: tf.Tensor, bias: tf.Tensor, *affine: tf.Tensor) -> WithGradient:
            branch, mask_gradient = self._dropped(tf.nn.bias_add(to_fp32(x), bias), mask)
            y, norm_gradient = self._norm(branch + to_fp32(residual), norm._replace(scale=affine[0], bias=affine[1]))

            def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
                d_total, affine_grads = norm_gradient(to_fp32(dy))
                d_residual = self.stored(d_total)
                dx = self.stored(mask_gradient(to_fp32(d_residual))) if mask else d_residual
                return dx, d_residual, *self.column_sums(to_fp32(dx), *affine_grads)

            return self.stored(y), gradient

        y = self.matmul(x, weights[0])
        return normalized(y, self.downcast(residual), or_zeros(weights[1], y), norm.scale, or_zeros(norm.bias, y))

    def add_and_prenorm(self, residual: tf.Tensor, last_branch: tf.Tensor, norm: Norm) -> Pair:
        total, normalize = residual + to_fp32(last_branch), super().normalize
        return total, self.recomputed(lambda *inputs: self.downcast(normalize(*inputs)), total, norm)

    def rotate(self, x: tf.Tensor, rotation: Rotation) -> tf.Tensor:
        def apply_rope(x: tf.Tensor, angles: Rotation) -> tf.Tensor:
            half = angles.cosines.shape[-1]
            halves = tf.reshape(to_fp32(x), [-1, x.shape[-1] // (2 * half), 2, half])
            cosines, sines = angles.cosines[:, None, None], angles.sines[:, None, None] * [[-1.0], [1.0]]
            return tf.reshape(self.downcast(halves * cosines + tf.reverse(halves, [2]) * sines), x.shape)

        @custom_gradient
        def rotated(x: tf.Tensor) -> WithGradient:
            return apply_rope(x, rotation), lambda dy: apply_rope(dy, rotation.backwards())

        return rotated(self.downcast(x))

    def project_and_attend(
        self, x: tf.Tensor, projections: Sequence[Pair], rotation: Rotation | None, windows: Windows, pattern: Pattern
    ) -> Pair:
        *qkv, x = self._project(self.downcast(x), projections, rotation, pattern)
        if isinstance(windows, Rows) and not windows.are_long:  # There is memory to keep short rows' scores.
            return attend_in_rows(self, qkv, windows, pattern), x
        return self.attend(qkv, windows, pattern), x

    def _project(self, x: tf.Tensor, projections: Sequence[Pair], rotation: Rotation | None, pattern: Pattern) -> Any:
        """Returns q, k, v and x. Use that x for the residual, so that cuBLAS adds its gradient within the matmuls."""
        layers, layer_biases = zip(*projections, strict=True)
        layer_terms = [self.matmul(self.matmul(x, w.down), w.up) if isinstance(w, Adapted) else None for w in layers]
        bases = [w.base if isinstance(w, Adapted) else w for w in layers]
        matrices, biases, lora_terms = map(self._split_qkv, (bases, layer_biases, layer_terms))
        adapted = [n for n, term in enumerate(lora_terms) if term is not None]
        # Without RoPE or a relative bias, the key's bias shifts all of a query's scores alike: softmax ignores that.
        uses_key_bias = rotation or pattern.relative_bias
        biased = [n for n, bias in enumerate(biases) if bias is not None and (n != 1 or uses_key_bias)]

        def rotated(qkv: Sequence[tf.Tensor], angles: Rotation | None) -> list[tf.Tensor]:
            return [self.stored(self.rotate(part, angles)) if angles else part for part in qkv[:2]] + [qkv[2]]

        @custom_gradient
        def projected(x: tf.Tensor, *weights: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
            def operands() -> list[list[tf.Tensor]]:
                """Pairs x with each matrix behind a barrier, or XLA would merge the matmuls and copy their results."""
                return [self.behind_barrier(x, matrix) for matrix in weights[:3]]

            qkv = [self.matmul(*each) for each in operands()]
            for n, term in zip(biased + adapted, weights[3:], strict=True):
                qkv[n] += self.downcast(term)

            def gradient(*d_results: tf.Tensor) -> tuple[tf.Tensor, ...]:
                d_qkv, dx = rotated(d_results[:3], rotation and rotation.backwards()), d_results[3]
                inputs = operands()  # Under `ProgramInParts`, reusing the forward pass's would keep three copies of x.
                for (_, matrix), d in zip(inputs, d_qkv, strict=True):
                    dx = self.stored(self.matmul(d, matrix, transpose_b=True) + dx)  # cuBLAS does the addition too.
                d_matrices = (self.matmul(x, d, transpose_a=True) for (x, _), d in zip(inputs, d_qkv, strict=True))
                d_biases = self.column_sums(*(to_fp32(d_qkv[n]) for n in biased))
                return dx, *d_matrices, *d_biases, *(d_qkv[n] for n in adapted)

            return [*rotated(qkv, rotation), x], gradient

        added = [biases[n] for n in biased] + [lora_terms[n] for n in adapted]
        return projected(x, *map(self.downcast, matrices), *added)

    def _split_qkv(self, weights: Sequence[tf.Tensor | None]) -> Sequence[tf.Tensor | None]:
        """Returns a tensor for each of q, k and v. If one dense layer gives all three, its tensor is split."""
        if len(weights) == 3:
            return weights
        return [None] * 3 if weights[0] is None else self.rearranged(lambda y: tf.split(y, 3, -1), weights[0])

    def take_rows(self, table: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Gathers by a one-hot matmul. A gather's gradient is a scatter, which is serial under --full_determinism."""
        return self.matmul(tf.one_hot(rows, table.shape[0]), table)

    def _subtract(self, weights: Sequence[tf.Variable], changes: tf.Tensor) -> None:
        # XLA fuses updates that share an operand of their own shape into one GPU kernel, so each is given one.
        ones = cache(lambda shape: self.behind_barrier(tf.ones(shape))[0])
        for weight, change in zip(weights, split_like(self.behind_barrier(changes)[0], weights), strict=True):
            weight.assign_sub(change * ones(tuple(change.shape)), read_value=False)

    def downcast(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(x, self.dtype)

    def as_operand(self, matrix: tf.Tensor | Adapted) -> tf.Tensor | Adapted:
        return tf.nest.map_structure(self.downcast, matrix)

    def reused(self, matrix: tf.Tensor) -> tf.Tensor:
        """Returns a weight matrix that layers share, unchanged, but makes XLA write its gradient so far to memory.

        The gradient then accumulates one layer at a time, and cuBLAS does each addition within that layer's matmul.
        """
        return custom_gradient(lambda matrix: (matrix, lambda d_matrix: self.stored(d_matrix)))(matrix)

    def rearranged(self, function: Callable[..., Any], *inputs: tf.Tensor) -> Any:
        """Calls `function`, and runs it again for its gradient, which would otherwise read axes from the forward pass.

        XLA needs those as constants, so it would take all of the layer's inputs for constants, and compile again for
        every batch.
        """
        return custom_gradient(lambda *xs: (function(*xs), lambda *dys: gradients_of(function, xs, dys)))(*inputs)

    def behind_barrier(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs = xla.optimization_barrier(*tensors)
        return [tf.ensure_shape(new, old.shape) for new, old in zip(outputs, tensors, strict=True)]

    def stored(self, x: tf.Tensor) -> tf.Tensor:
        """Casts x to the compute dtype, and makes XLA write it to memory."""
        return self.behind_barrier(self.downcast(x))[0]

    @staticmethod
    def column_sums(*tensors: tf.Tensor) -> list[tf.Tensor]:
        """Sums each tensor of [tokens, features] over its tokens, all in one GPU kernel."""
        return tf.split(tf.reduce_sum(tf.concat(tensors, 1), 0), len(tensors)) if tensors else []

    def _dropped(self, x: tf.Tensor, mask: Mask | None) -> WithGradient:
        """Returns x after dropout, and a gradient function that redraws the mask. The barrier stops XLA storing it."""
        if not mask:
            return x, lambda dy: dy
        features = x.shape[-1]

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            return dy * mask._replace(keys=self.behind_barrier(mask.keys)[0]).values(features)

        return x * mask.values(features), gradient

    def _norm(self, x: tf.Tensor, norm: Norm) -> WithGradient:
        """Returns the norm, and a function that gives x's gradient and the unsummed gradients of scale and bias."""
        center = row_mean if norm.centered else lambda x: 0.0
        mean = center(x)
        if self.dtype != tf.float32:  # The variance in one pass, which loses far less than rounding x to 16 bits does.
            scale = tf.math.rsqrt(tf.nn.relu(row_mean(tf.square(x)) - tf.square(mean)) + norm.epsilon)
            x_hat = (to_fp32(self.stored(x)) - mean) * scale
        else:
            scale = tf.math.rsqrt(row_mean(tf.square(x - mean)) + norm.epsilon)
            # XLA for a CPU drops barriers and would recompute products through every layer. A division stops that.
            x_hat = (x - mean) * tf.square(scale) / scale
        kept = self.stored(x_hat)

        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, Pair]:
            x_hat, d_x_hat = to_fp32(kept), dy * norm.scale
            return (d_x_hat - center(d_x_hat) - x_hat * row_mean(d_x_hat * x_hat)) * scale, (dy * x_hat, dy)

        return tf.nn.bias_add(x_hat * norm.scale, norm.bias), gradient


def or_zeros(bias: tf.Tensor | None, like: tf.Tensor) -> tf.Tensor:
    return tf.zeros(like.shape[-1:]) if bias is None else bias
