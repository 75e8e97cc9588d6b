"""Self-attention's three projections, with a gradient that moves few bytes."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from squad_job.model.kernels.gradients import custom_gradient
from squad_job.model.kernels.operands import Adapted, Pair, to_fp32
from squad_job.model.kernels.positions import Pattern, Rotation

if TYPE_CHECKING:
    from squad_job.model.kernels.gpu.kernels import GpuKernels


def project(
    kernels: "GpuKernels", x: tf.Tensor, projections: Sequence[Pair], rotation: Rotation | None, pattern: Pattern
) -> list[tf.Tensor]:
    """Returns q, k, v and x. Use that x for the residual, so that cuBLAS adds its gradient within the matmuls."""
    matrices, biases, lora_terms = (_in_three(each, kernels) for each in _split_off_adapters(x, projections, kernels))
    adapted = [n for n, term in enumerate(lora_terms) if term is not None]
    # Without RoPE or a relative bias, the key's bias adds one constant to a query's scores, which the softmax ignores.
    biased = [n for n, bias in enumerate(biases) if bias is not None and (n != 1 or rotation or pattern.relative_bias)]

    def rotated(qkv: Sequence[tf.Tensor], angles: Rotation | None) -> list[tf.Tensor]:
        return [kernels.stored(kernels.rotate(part, angles)) if angles else part for part in qkv[:2]] + [qkv[2]]

    @custom_gradient
    def projected(x: tf.Tensor, *weights: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        def operands() -> list[list[tf.Tensor]]:
            """Pairs x with each kernel behind a barrier, or XLA would merge the matmuls and copy each result out."""
            return [kernels.behind_barrier(x, kernel) for kernel in weights[:3]]

        qkv = [kernels.matmul(*each) for each in operands()]
        for n, term in zip(biased + adapted, weights[3:], strict=True):
            qkv[n] += kernels.downcast(term)

        def gradient(*d_results: tf.Tensor) -> tuple[tf.Tensor, ...]:
            d_qkv, dx = rotated(d_results[:3], rotation and rotation.backwards()), d_results[3]
            inputs = operands()  # Under `ProgramInParts`, reusing the forward pass's would keep three copies of x.
            for (_, kernel), d in zip(inputs, d_qkv, strict=True):
                dx = kernels.stored(kernels.matmul(d, kernel, transpose_b=True) + dx)  # cuBLAS does the addition too.
            d_kernels = (kernels.matmul(x, d, transpose_a=True) for (x, _), d in zip(inputs, d_qkv, strict=True))
            d_biases = kernels.column_sums(*(to_fp32(d_qkv[n]) for n in biased))
            return dx, *d_kernels, *d_biases, *(d_qkv[n] for n in adapted)

        return [*rotated(qkv, rotation), x], gradient

    added = [biases[n] for n in biased] + [lora_terms[n] for n in adapted]
    return projected(x, *map(kernels.downcast, matrices), *added)


def _split_off_adapters(x: tf.Tensor, projections: Sequence[Pair], kernels: "GpuKernels") -> list[Sequence[Any]]:
    """Returns three lists: the base kernels, the biases, and what each LoRA adapter adds to its layer's output."""
    own, biases = zip(*projections, strict=True)
    lora_terms = [
        kernels.matmul(kernels.matmul(x, each.down), each.up) if isinstance(each, Adapted) else None for each in own
    ]
    return [[each.base if isinstance(each, Adapted) else each for each in own], biases, lora_terms]


def _in_three(weights: Sequence[tf.Tensor | None], kernels: "GpuKernels") -> Sequence[tf.Tensor | None]:
    """Returns a tensor for each of q, k and v. If one dense layer gives all three, its tensor is split."""
    if len(weights) == 3:
        return weights
    if weights[0] is None:
        return [None] * 3
    return kernels.rearranged(lambda all_three: tf.split(all_three, 3, -1), weights[0])
