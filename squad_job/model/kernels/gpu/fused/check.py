"""Compares the fused kernels on this process's device with `plain` on the host, at a model's own sizes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from squad_job.model.kernels.compiling import jit
from squad_job.model.kernels.dropout import Dropout, DropoutSite, Mask
from squad_job.model.kernels.gpu.fused.kernels import FusedKernels
from squad_job.model.kernels.gpu.fused.variants import WIDTHS, LayerSizes
from squad_job.model.kernels.gradients import gradients_of
from squad_job.model.kernels.layouts import Flat
from squad_job.model.kernels.operands import DTYPES, Norm, to_fp32
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.kernels.positions import Pattern

# The error allowed in a row, relative to its norm plus the mean norm. Rounding alone gives under a third of each.
_TOLERANCES = {"bf16": 4e-2, "fp16": 5e-3, "fp32": 1e-4}
_LENGTHS = np.array([201, 1, 64, 47, 0], np.int32)
_FILLER = 70  # With an odd number of slots, every kernel has a partial block.
_KEYS = np.random.RandomState(0).randint(2**32, size=(len(_LENGTHS), 2), dtype=np.uint32)
Block = Callable[..., Sequence[tf.Tensor]]


def find_fault(sizes: LayerSizes, precision: str) -> str | None:
    """Describes the first fused block with a wrong result or gradient, if any. One that cannot run raises `OpError`."""
    for name, shapes, block in _cases(sizes):
        plain = partial(_forward_and_backward, partial(block, Kernels(tf.float32)))
        fused = partial(_forward_and_backward, partial(block, FusedKernels(DTYPES[precision])))
        with tf.device("/CPU:0"):
            random = np.random.RandomState(1)
            inputs = [_random_input(random, shape) for shape in shapes]
            d_result = _random_input(random, shapes[0]) * (np.arange(shapes[0][0]) < _LENGTHS.sum())[:, None]
            expected = plain(*(tf.constant(_without_filler(each)) for each in (d_result, *inputs)))
        found = [each.numpy() for each in jit(fused, "check")(d_result, *inputs)]
        error_share = np.max(list(map(_worst_row_error, found, map(np.asarray, expected))))
        if not error_share <= _TOLERANCES[precision]:
            return f"{name} has an error of {error_share:.2g}, where rounding explains {_TOLERANCES[precision]:g}"
    return None


def _cases(sizes: LayerSizes) -> Iterator[tuple[str, list[list[int]], Block]]:
    """Yields each case's name, its inputs' shapes, and a function of a back end and those inputs."""
    slots = int(_LENGTHS.sum()) + _FILLER
    for rate in (0.0, 0.5):  # At 0.5, dropout's scale is 2, which adds no rounding error.
        dropout = "with dropout" if rate else "without dropout"
        for radius in sizes.sliding_radii:
            pattern = Pattern(sizes.heads, sliding_radius=radius, causal=sizes.causal)
            shapes = [[slots, heads * sizes.head_dim] for heads in (sizes.heads, sizes.key_heads, sizes.key_heads)]
            yield f"attention {dropout}", shapes, partial(_attend, pattern, rate)
        if sizes.hidden <= WIDTHS[-1] and not (rate and sizes.pre_norm):
            shapes = [[slots, sizes.hidden]] * 2 + [[sizes.hidden]] * 3
            yield f"the norm {dropout}", shapes, partial(_normalize, sizes, rate)


def _attend(pattern: Pattern, rate: float, kernels: Kernels, *qkv: tf.Tensor) -> Sequence[tf.Tensor]:
    windows = Flat(*map(tf.constant, (_LENGTHS, _LENGTHS, _LENGTHS, _KEYS)))
    return [kernels.attend([part / 2 for part in qkv], windows, pattern._replace(dropout=_site(rate)))]


def _normalize(sizes: LayerSizes, rate: float, kernels: Kernels, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    branch, residual, bias, scale, shift = inputs
    norm, mask = Norm(scale, shift, 1e-5, sizes.centered), None
    if sizes.pre_norm:
        return kernels.add_and_prenorm(residual, kernels.downcast(branch), norm)
    if site := _site(rate):
        lengths = np.append(_LENGTHS[:-1], branch.shape[0] - _LENGTHS.sum())
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        mask = Mask(site, tf.constant(np.repeat(_KEYS, lengths, 0)), tf.constant(positions))
    if isinstance(kernels, FusedKernels):  # `add_and_normalize` has a matmul too, which TF32 might round.
        return kernels.end_branch(branch, bias, mask, kernels.downcast(residual), norm)
    return [kernels.normalize(kernels.drop(branch + bias, mask) + residual, norm)]


def _site(rate: float) -> DropoutSite | None:
    return Dropout(tf.constant(_KEYS)).next_site(rate)


def _forward_and_backward(block: Block, d_result: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Returns the block's results, and then its inputs' gradients when each result's gradient is `d_result`."""

    def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return list(map(to_fp32, block(*inputs)))

    results = run(*inputs)
    return [*results, *map(tf.convert_to_tensor, gradients_of(run, inputs, [d_result] * len(results)))]


def _random_input(random: np.random.RandomState, shape: list[int]) -> np.ndarray:
    """Draws values that every precision holds exactly."""
    return (np.round(random.randn(*shape) * 16) / 16).astype(np.float32)


def _without_filler(x: np.ndarray) -> np.ndarray:
    return x[: _LENGTHS.sum()] if x.ndim == 2 else x


def _worst_row_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Compares rows, relative to their norms. Padding may hold any finite values, as its gradient is 0."""
    gaps, norms = (np.linalg.norm(each, axis=-1) for each in (_without_filler(found) - expected, expected))
    return float(np.max(gaps / (norms + np.mean(norms) + 1e-9))) if np.isfinite(found).all() else np.inf
