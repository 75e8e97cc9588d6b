"""The encoder's building blocks, over [slots, features].

Matrix products take a narrow type, and all other arithmetic is float32. A compiled step is bound by the bytes that it
moves, so there the tensors between blocks are narrow too, and a gradient computes again whatever is cheap to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from squad_job.model.kernels.activations import Activation, as_programs, cublas_gelu, tanh_gelu
from squad_job.model.kernels.gradients import called_with, custom_gradient, gradients_of, tensors_in

_ROWS_STEP = 128
DTYPES = {"fp32": tf.float32, "fp16": tf.float16, "bf16": tf.bfloat16}
Pair = tuple[tf.Tensor, tf.Tensor]  # a weight and its bias, which `dense` and attention allow to be None
Mask = tuple[Callable[[tf.Tensor], tf.Tensor], tf.Tensor] | None  # a function that draws it, and its keys
WithGradient = tuple[tf.Tensor, Callable[..., Any]]


class Adapted(NamedTuple):
    """A dense kernel that stands for `base + down @ up`. The sum is never formed, and nor is its gradient."""

    base: tf.Tensor
    down: tf.Tensor
    up: tf.Tensor

    def __mul__(self, factor: Any) -> "Adapted":
        return Adapted(self.base * factor, self.down, self.up * factor)


def wide(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def product(a: tf.Tensor, b: tf.Tensor, dtype: tf.DType, *, transpose_b: bool = False) -> tf.Tensor:
    return wide(tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype), transpose_b=transpose_b))


@dataclass(frozen=True)
class Kernels:
    dtype: tf.DType  # of matrix products
    compiled: bool
    own_programs: bool = False  # In a step that is not compiled, XLA still makes one loop of an activation.
    portable: bool = False  # The graph is for ONNX Runtime, which fuses only the forms that it knows.
    long_windows: bool = False  # Attention's scores are too many to keep.
    # For an encoder whose arithmetic is all `fused`. Under `own_programs`, a cast is then no pass of its own.
    all_fused: bool = False
    only_answers: bool = False  # Often a single window, for which copying weights costs more than copying results.

    @property
    def _stays_narrow(self) -> bool:
        return self.compiled or (self.all_fused and self.own_programs)

    def narrowed(self, x: tf.Tensor) -> tf.Tensor:
        """Outside XLA, each cast would be one more pass over the tensor, so there it stays float32."""
        return tf.nest.map_structure(partial(tf.cast, dtype=self.dtype), x) if self._stays_narrow else x

    def behind_barrier(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        """The same values, which XLA writes to memory and cannot see behind. For use inside a custom gradient."""
        if not self.compiled:
            return list(tensors)
        return [
            tf.ensure_shape(new, old.shape)
            for new, old in zip(xla.optimization_barrier(*tensors), tensors, strict=True)
        ]

    def stored(self, x: tf.Tensor) -> tf.Tensor:
        return self.behind_barrier(self.narrowed(x))[0]

    def reused(self, matrix: tf.Tensor) -> tf.Tensor:
        """For a further use. The uses' gradients then add up one by one, which cuBLAS does as it computes each."""
        return custom_gradient(lambda matrix: (matrix, self.stored))(matrix) if self.compiled else matrix

    def for_gradient(self, compute: Callable[[tf.Tensor], Any], x: tf.Tensor) -> tuple[Any, Callable[[], Any]]:
        """`compute(x)`, and a function that gives the backward pass the same result.

        Under XLA that is computed again, so only x is kept. Without the barrier, XLA would merge the two computations.
        """
        result = compute(x)
        return result, lambda: compute(*self.behind_barrier(x)) if self.compiled else result

    def matmul(self, a: tf.Tensor, b: tf.Tensor, **transposes: bool) -> tf.Tensor:
        if isinstance(b, Adapted):
            a = tf.cast(a, self.dtype)
            return self.matmul(a, b.base) + self.adapters_share(a, b)
        result = tf.matmul(tf.cast(a, self.dtype), tf.cast(b, self.dtype), **transposes)
        return result if self._stays_narrow else wide(result)

    def adapters_share(self, x: tf.Tensor, kernel: Adapted) -> tf.Tensor:
        return self.matmul(self.matmul(x, kernel.down), kernel.up)

    def dense(self, x: tf.Tensor, weights: Pair) -> tf.Tensor:
        y = self.matmul(x, weights[0])
        if weights[1] is None:
            return y
        if self.compiled or y.dtype == tf.float32:
            return tf.nn.bias_add(y, self.narrowed(weights[1]))

        @custom_gradient
        def biased(y: tf.Tensor, bias: tf.Tensor) -> WithGradient:
            """Outside XLA, TensorFlow would add up the bias's gradient in the narrow type, which drops small terms."""
            return tf.nn.bias_add(y, self.narrowed(bias)), lambda dy: (dy, *self.column_sums(wide(dy)))

        return biased(y, wide(weights[1]))

    def recomputed(self, function: Callable[..., Any], *inputs: Any, **fixed: Any) -> Any:
        """`function(*inputs, **fixed)`, of which the backward pass keeps only the inputs. `fixed` get no gradients."""
        run = partial(called_with, function, inputs, fixed)
        return self._keeping_only(tensors_in(inputs), run, partial(gradients_of, run))

    def rearranged(self, function: Callable[..., Any], *inputs: tf.Tensor) -> Any:
        """For a split, a join, a transpose or the like within a layer, outside any custom gradient.

        Its usual gradient takes its axes from the forward pass's results. XLA needs them as constants, so it would
        take all of the layer's inputs for constants, and compile again for every batch.
        """
        if not self.compiled:
            return function(*inputs)
        return custom_gradient(lambda *own: (function(*own), lambda *d: gradients_of(function, own, d)))(*inputs)

    def fused(self, block: Callable[..., Any], *inputs: Any, **fixed: Any) -> Any:
        """`block(kernels, *inputs, **fixed)`, `recomputed`. With `own_programs` and `all_fused`, each way is a program.

        XLA compiles it again for each number of slots, so those must be few. The block's `kernels.dtype` is the type in
        which to hand a tensor to a matrix product.
        """
        plain = Kernels(self.dtype if self._stays_narrow else tf.float32, compiled=False, portable=self.portable)
        if self.portable:
            return block(plain, *inputs, **fixed)
        if not (self.own_programs and self.all_fused):
            return self.recomputed(partial(block, plain), *inputs, **fixed)
        forward, backward = (partial(program, inputs, fixed) for program in _programs_of(block, plain))
        return self._keeping_only(tensors_in(inputs), forward, backward)

    def _keeping_only(self, inputs: list[tf.Tensor], forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
        @custom_gradient
        def run(*inputs: tf.Tensor) -> WithGradient:
            def gradient(*d_outputs: tf.Tensor) -> Any:
                # Left alone, the second computation would begin at once, or be merged with the first.
                with tf.control_dependencies(d_outputs):
                    late = self.behind_barrier(*map(tf.identity, inputs), *d_outputs)
                    return backward(late[: len(inputs)], late[len(inputs) :])

            return forward(*inputs), gradient

        return run(*inputs)

    def dense_and_activate(self, x: tf.Tensor, weights: Pair, activation: Activation) -> tf.Tensor:
        @custom_gradient
        def activated(x: tf.Tensor, bias: tf.Tensor) -> WithGradient:
            x = tf.nn.bias_add(x, self.narrowed(bias))
            (y, _), again = self.for_gradient(lambda x: activation(wide(x)), x)
            if activation is tanh_gelu and x.dtype != tf.float32:
                y = cublas_gelu(x)

            def gradient(dy: tf.Tensor) -> Pair:
                dx = self.narrowed(again()[1](wide(dy)))
                # The maximum changes no number. It keeps XLA from writing dx as float32 for a second kernel to sum.
                summed = tf.maximum(dx, dx.dtype.min) if self.compiled else dx
                return self.stored(dx), tf.reduce_sum(wide(summed), 0)

            return self.stored(y), gradient

        @custom_gradient
        def activated_in_one_loop(x: tf.Tensor, bias: tf.Tensor) -> WithGradient:
            rows, (forward, backward) = tf.shape(x)[0], as_programs(activation)

            def rounded_up(x: tf.Tensor) -> tf.Tensor:  # XLA compiles once for each size. The surplus is cut off.
                return tf.concat([x, tf.zeros([-rows % _ROWS_STEP, x.shape[-1]])], 0)

            def gradient(dy: tf.Tensor) -> Pair:
                dx = backward(kept, bias, rounded_up(dy))[:rows]
                return dx, tf.raw_ops.BiasAddGrad(out_backprop=dx)

            kept = rounded_up(x)
            return forward(kept, bias)[:rows], gradient

        return (activated_in_one_loop if self.own_programs else activated)(self.matmul(x, weights[0]), weights[1])

    def drop(self, x: tf.Tensor, mask: Mask) -> tf.Tensor:
        return custom_gradient(lambda x: self._dropped(x, mask))(x) if mask else x

    def normalize_and_drop(self, x: tf.Tensor, norm: Pair, epsilon: float, mask: Mask) -> tf.Tensor:
        """From float32, as the embeddings are."""

        @custom_gradient
        def normalized(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> WithGradient:
            y, norm_gradient = self._layer_norm(x, gamma, beta, epsilon)
            y, mask_gradient = self._dropped(y, mask)

            def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
                dx, terms = norm_gradient(mask_gradient(wide(dy)))
                return dx, *self.column_sums(*terms)

            return self.stored(y), gradient

        return normalized(x, *norm)

    def add_and_normalize(
        self, x: tf.Tensor, bias: tf.Tensor, mask: Mask, residual: tf.Tensor, norm: Pair, epsilon: float
    ) -> tf.Tensor:
        """LayerNorm(dropout(x + bias) + residual)."""

        @custom_gradient
        def normalized(x: tf.Tensor, residual: tf.Tensor, bias: tf.Tensor, *norm: tf.Tensor) -> WithGradient:
            branch, mask_gradient = self._dropped(tf.nn.bias_add(wide(x), bias), mask)
            y, norm_gradient = self._layer_norm(branch + wide(residual), norm[0], norm[1], epsilon)

            def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
                d_total, terms = norm_gradient(wide(dy))
                d_residual = self.stored(d_total)
                dx = self.stored(mask_gradient(wide(d_residual))) if mask else d_residual
                return dx, d_residual, *self.column_sums(wide(dx), *terms)

            return self.stored(y), gradient

        return normalized(x, residual, bias, *norm)

    def column_sums(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        if not (self.compiled and tensors):
            return [tf.raw_ops.BiasAddGrad(out_backprop=each) for each in tensors]
        return tf.split(tf.reduce_sum(tf.concat(tensors, 1), 0), len(tensors))  # as one kernel

    def _dropped(self, x: tf.Tensor, mask: Mask) -> WithGradient:
        if not mask:
            return x, lambda dy: dy
        values, again = self.for_gradient(*mask)
        return x * values, lambda dy: dy * again()

    def _layer_norm(self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> WithGradient:
        """The gradient gives x's, and the terms whose column sums are gamma's and beta's."""
        mean = _row_mean(x)
        if self.portable:
            centred = x - mean
            deviation = tf.sqrt(_row_mean(tf.pow(centred, 2.0)) + epsilon)
            unit, scale = centred / deviation, 1 / deviation
        elif self.compiled and self.dtype != tf.float32:  # One pass, which loses far less than narrowing x does.
            scale = tf.math.rsqrt(tf.nn.relu(_row_mean(tf.square(x)) - tf.square(mean)) + epsilon)
            unit = (wide(self.stored(x)) - mean) * scale
        else:
            centred = x - mean
            scale = tf.math.rsqrt(_row_mean(tf.square(centred)) + epsilon)
            # XLA for a CPU drops barriers, and would repeat a chain of products through every layer, but no division.
            unit = centred * tf.square(scale) / scale if self.compiled else centred * scale
        kept = self.stored(unit)

        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, Pair]:
            unit, d_unit = wide(kept), dy * gamma
            return (d_unit - _row_mean(d_unit) - unit * _row_mean(d_unit * unit)) * scale, (dy * unit, dy)

        return tf.nn.bias_add(unit * gamma, beta), gradient


@cache
def _programs_of(block: Callable[..., Any], kernels: Kernels) -> list[Callable[..., Any]]:
    def forward(inputs: Any, fixed: dict[str, Any], *tensors: tf.Tensor) -> Any:
        return called_with(partial(block, kernels), inputs, fixed, *tensors)

    def backward(inputs: Any, fixed: dict[str, Any], tensors: list[tf.Tensor], d_outputs: list[tf.Tensor]) -> Any:
        return gradients_of(partial(forward, inputs, fixed), tensors, d_outputs)

    return [tf.function(each, jit_compile=True, autograph=False) for each in (forward, backward)]


def _row_mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)
