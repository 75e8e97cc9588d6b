"""The blocks that architectures are made of. This class defines each, and the other back ends override it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.dropout import Mask
from squad_job.model.kernels.gradients import WithGradient, called_with, custom_gradient, gradients_of, tensors_in
from squad_job.model.kernels.layouts import Flat, Windows
from squad_job.model.kernels.operands import Activation, Adapted, Norm, Pair, Update, to_fp32
from squad_job.model.kernels.plain.attention import all_heads, block_by_block, head_by_head
from squad_job.model.kernels.positions import Pattern, Rotation


@dataclass(frozen=True)
class Kernels:
    """The blocks, in ops that TensorFlow can differentiate and ONNX can express. Activations are [slots, features].

    Matmuls run in the compute dtype, `dtype`, and all other arithmetic in float32. A block accepts either type. It
    returns the type that `downcast` gives, unless it says that it returns float32. A slot is a token or padding.
    """

    dtype: tf.DType

    def matmul(
        self, a: tf.Tensor, b: tf.Tensor | Adapted, *, transpose_a: bool = False, transpose_b: bool = False
    ) -> tf.Tensor:
        a = tf.cast(a, self.dtype)
        if isinstance(b, Adapted):
            return self.matmul(a, b.base) + self.matmul(self.matmul(a, b.down), b.up)
        return self.downcast(tf.matmul(a, tf.cast(b, self.dtype), transpose_a, transpose_b))

    def dense(self, x: tf.Tensor, weights: Pair) -> tf.Tensor:
        y = self.matmul(x, weights[0])
        return y if weights[1] is None else tf.nn.bias_add(y, self.downcast(weights[1]))

    def dense_and_activate(self, x: tf.Tensor, weights: Pair, activation: Activation) -> tf.Tensor:
        return self.downcast(activation(to_fp32(self.dense(x, weights))))

    def gated(self, x: tf.Tensor, projections: Sequence[Pair], activation: Activation) -> tf.Tensor:
        """Returns activation(first projection) * second projection, as in a GLU. One dense layer may give both."""
        return self._gate(activation, *self._projected(x, projections, 2))

    def drop(self, x: tf.Tensor, mask: Mask | None) -> tf.Tensor:
        """Applies dropout, and keeps the type of x."""
        return tf.cast(to_fp32(x) * mask.values(x.shape[-1]), x.dtype) if mask else x

    def normalize(self, x: tf.Tensor, norm: Norm) -> tf.Tensor:
        """Returns LayerNorm or RMS norm in float32. ONNX Runtime fuses this form."""
        x = to_fp32(x)
        x = x - row_mean(x) if norm.centered else x
        scaled = x / tf.sqrt(row_mean(tf.pow(x, 2.0)) + norm.epsilon) * norm.scale
        return scaled if norm.bias is None else tf.nn.bias_add(scaled, norm.bias)

    def normalize_and_drop(self, x: tf.Tensor, norm: Norm, mask: Mask | None) -> tf.Tensor:
        return self.downcast(self.drop(self.normalize(x, norm), mask))

    def add_and_normalize(
        self, x: tf.Tensor, weights: Pair, mask: Mask | None, residual: tf.Tensor, norm: Norm
    ) -> tf.Tensor:
        """Returns norm(dropout(dense(x)) + residual), which ends a post-norm sublayer, as in BERT."""
        return self.downcast(self.normalize(self.drop(to_fp32(self.dense(x, weights)), mask) + to_fp32(residual), norm))

    def add_and_prenorm(self, residual: tf.Tensor, last_branch: tf.Tensor, norm: Norm) -> Pair:
        """Adds the last sublayer's output to the float32 residual. Returns that sum, and its norm for the next one."""
        total = residual + to_fp32(last_branch)
        return total, self.downcast(self.normalize(total, norm))

    def rotate(self, x: tf.Tensor, rotation: Rotation) -> tf.Tensor:
        """Applies RoPE, which pairs each feature in the first half of a head with one in the second half."""
        half, features = rotation.cosines.shape[-1], x.shape[-1]
        first, second = tf.split(tf.reshape(to_fp32(x), [-1, features // (2 * half), 2 * half]), 2, 2)
        cosines, sines = rotation.cosines[:, None], rotation.sines[:, None]
        rotated = tf.concat([first * cosines - second * sines, second * cosines + first * sines], 2)
        return self.downcast(tf.reshape(rotated, [-1, features]))

    def attend(self, qkv: Sequence[tf.Tensor], windows: Windows, pattern: Pattern) -> tf.Tensor:
        """Attends within each window, from q, k, v [tokens, heads * head_dim]. The gradient recomputes the scores."""
        if isinstance(windows, Flat):
            return block_by_block(qkv, windows, pattern)
        if windows.are_long:
            return head_by_head(self, qkv, windows, pattern)
        return self.recomputed(lambda qkv, pattern: all_heads(self, qkv, windows, pattern), qkv, pattern)

    def project_and_attend(
        self, x: tf.Tensor, projections: Sequence[Pair], rotation: Rotation | None, windows: Windows, pattern: Pattern
    ) -> Pair:
        """Projects x by three dense layers, or by one for all three, and attends. It also returns x, for a residual."""
        query, key, value = self._projected(x, projections, 3)
        if rotation:
            query, key = self.rotate(query, rotation), self.rotate(key, rotation)
        return self.attend([query, key, value], windows, pattern), x

    def take_rows(self, table: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Gathers rows from a small table. The reshape makes a repeated row's gradients add up in float32."""
        return self.downcast(tf.gather(tf.reshape(to_fp32(table), [-1, table.shape[-1]]), rows))

    def adamw(
        self, weights: Sequence[tf.Variable], decays: Sequence[bool], moments: Pair, gradient: tf.Tensor, update: Update
    ) -> None:
        """Updates the weights as Keras's AdamW does. Their gradients and moments are each concatenated in a vector."""
        m, v = moments
        gradient = tf.reshape(tf.math.multiply_no_nan(gradient, update.factor), m.shape)
        for weight, is_decayed in zip(weights, decays, strict=True):
            if is_decayed:
                weight.assign_sub(weight * (update.rate * update.decay), read_value=False)
        if len(weights) == 1:  # One op does all that follows, with no temporary tensor.
            scalars = (update.beta1_power, update.beta2_power, update.rate, update.beta1, update.beta2, update.epsilon)
            named = dict(zip(("beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon"), scalars, strict=True))
            tf.raw_ops.ResourceApplyAdam(var=weights[0].handle, m=m.handle, v=v.handle, grad=gradient, **named)
            return
        m.assign_add((gradient - m) * (1 - update.beta1), read_value=False)
        v.assign_add((tf.square(gradient) - v) * (1 - update.beta2), read_value=False)
        step = update.rate * tf.sqrt(1 - update.beta2_power) / (1 - update.beta1_power)
        self._subtract(weights, m * step / (tf.sqrt(v) + update.epsilon))

    def _subtract(self, weights: Sequence[tf.Variable], changes: tf.Tensor) -> None:
        for weight, change in zip(weights, split_like(changes, weights), strict=True):
            weight.assign_sub(change, read_value=False)

    def _gate(self, activation: Activation, inputs: tf.Tensor, gates: tf.Tensor) -> tf.Tensor:
        return self.downcast(activation(to_fp32(inputs)) * to_fp32(gates))

    def _projected(self, x: tf.Tensor, projections: Sequence[Pair], count: int) -> list[tf.Tensor]:
        """Returns `count` projections of x: from as many dense layers, or by splitting the output of a fused one."""
        results = [self.dense(x, each) for each in projections]
        return results if len(results) == count else self.rearranged(lambda y: tf.split(y, count, 1), *results)

    # These change no value, apart from rounding. A back end overrides them to control what is stored, and its type.

    def downcast(self, x: tf.Tensor) -> tf.Tensor:
        """Casts x to the type that this back end passes between blocks."""
        return to_fp32(x)

    def as_operand(self, matrix: tf.Tensor | Adapted) -> tf.Tensor | Adapted:
        """Prepares a weight matrix for a layer. A back end may cast it here, once for all its uses."""
        return matrix

    def reused(self, matrix: tf.Tensor) -> tf.Tensor:
        """Marks another use of a weight matrix that layers share, as in ALBERT."""
        return matrix

    def rearranged(self, function: Callable[..., Any], *inputs: tf.Tensor) -> Any:
        """Calls a function that only moves values within a layer, such as a split, a concat or a transpose."""
        return function(*inputs)

    def behind_barrier(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """Returns the same values, but makes a compiler write them to memory. No gradient passes through."""
        return list(tensors)

    def recomputed(self, function: Callable[..., Any], *inputs: Any, **fixed: Any) -> Any:
        """Calls `function(*inputs, **fixed)` with gradient checkpointing. `fixed` get no gradients."""
        run = partial(called_with, function, inputs, fixed)

        @custom_gradient
        def keeping_only(*tensors: tf.Tensor) -> WithGradient:
            def gradient(*d_outputs: tf.Tensor) -> Any:
                # Without this, the recomputation would start at once, or be merged with the forward pass.
                with tf.control_dependencies(d_outputs):
                    delayed = self.behind_barrier(*map(tf.identity, tensors), *d_outputs)
                    return gradients_of(run, delayed[: len(tensors)], delayed[len(tensors) :])

            return run(*tensors), gradient

        return keeping_only(*tensors_in(inputs))


def row_mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)


def split_like(vector: tf.Tensor, weights: Sequence[tf.Variable]) -> list[tf.Tensor]:
    """Splits a flat vector into one tensor for each weight, in that weight's shape."""
    pieces = tf.split(vector, [weight.shape.num_elements() for weight in weights])
    return [tf.reshape(piece, weight.shape) for piece, weight in zip(pieces, weights, strict=True)]
