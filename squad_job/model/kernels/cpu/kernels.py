"""The blocks as C++ ops, each of which is one pass over its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.cpu.library import ACTIVATION_OPS, Ops, left_out, shaped_like
from squad_job.model.kernels.dropout import DropoutSite, Mask, threshold
from squad_job.model.kernels.layouts import Flat, Windows
from squad_job.model.kernels.operands import Activation, Adapted, Norm, Pair, Update
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.kernels.positions import Pattern, Rotation


@dataclass(frozen=True)
class CpuKernels(Kernels):
    """Runs the blocks over `flat` windows, in float32 or bfloat16. An activation that has no op runs as in `plain`."""

    ops: Ops
    threads: int  # for each op

    def matmul(
        self, a: tf.Tensor, b: tf.Tensor | Adapted, *, transpose_a: bool = False, transpose_b: bool = False
    ) -> tf.Tensor:
        """Multiplies with no cast first, so a float32 weight has a float32 gradient and no 16-bit copy."""
        transposes = {"transpose_a": transpose_a, "transpose_b": transpose_b}
        if isinstance(b, Adapted) or self.dtype not in self.ops.matmul_dtypes:
            return super().matmul(a, b, **transposes)
        y = self._run("Multiply", a=a, b=b, T=self.dtype, Y=self.dtype, **transposes)
        y.set_shape([a.shape[transpose_a], b.shape[not transpose_b]])
        return y

    def dense(self, x: tf.Tensor, weights: Pair) -> tf.Tensor:
        y = self.matmul(x, weights[0])
        return y if weights[1] is None else shaped_like(self._run("AddBias", x=y, bias=weights[1]), y)

    def dense_and_activate(self, x: tf.Tensor, weights: Pair, activation: Activation) -> tf.Tensor:
        if activation not in ACTIVATION_OPS:
            return super().dense_and_activate(x, weights, activation)
        return self._activate(ACTIVATION_OPS[activation], self.matmul(x, weights[0]), weights[1], None)

    def gated(self, x: tf.Tensor, projections: Sequence[Pair], activation: Activation) -> tf.Tensor:
        if activation not in ACTIVATION_OPS:
            return super().gated(x, projections, activation)
        inputs, gates = self._projected(x, projections, 2)
        return self._activate(ACTIVATION_OPS[activation], inputs, None, gates)

    def drop(self, x: tf.Tensor, mask: Mask | None) -> tf.Tensor:
        return shaped_like(self._run("Drop", x=x, **_mask_arguments(mask)), x) if mask else x

    def normalize(self, x: tf.Tensor, norm: Norm) -> tf.Tensor:
        return self._normalize(x, norm, tf.float32)[0]

    def add_and_normalize(
        self, x: tf.Tensor, weights: Pair, mask: Mask | None, residual: tf.Tensor, norm: Norm
    ) -> tf.Tensor:
        return self._normalize(self.matmul(x, weights[0]), norm, self.dtype, residual, bias=weights[1], mask=mask)[0]

    def add_and_prenorm(self, residual: tf.Tensor, last_branch: tf.Tensor, norm: Norm) -> Pair:
        normalized, total = self._normalize(last_branch, norm, self.dtype, residual, total_is_used=True)
        return total, normalized

    def rotate(self, x: tf.Tensor, rotation: Rotation) -> tf.Tensor:
        return shaped_like(self._run("Rotate", x=self.downcast(x), **rotation._asdict(), backwards=False), x)

    def attend(self, qkv: Sequence[tf.Tensor], windows: Windows, pattern: Pattern) -> tf.Tensor:
        assert isinstance(windows, Flat)
        query, key, value = map(self.downcast, qkv)
        if windows.key_tokens is not None:
            key, value = self.take_rows(key, windows.key_tokens), self.take_rows(value, windows.key_tokens)
        attended, _ = self._run(
            "Attend",
            query=query,
            key=key,
            value=value,
            windows=tf.stack([windows.query_counts, windows.key_counts, windows.lengths], 1),
            query_table=_optional(pattern.relative_bias.get("query")),
            key_table=_optional(pattern.relative_bias.get("key")),
            heads=pattern.heads,
            sliding_radius=pattern.sliding_radius or -1,
            causal=pattern.causal,
            **_dropout_arguments(pattern.dropout, windows.keys),
        )
        return shaped_like(attended, query)

    def adamw(
        self, weights: Sequence[tf.Variable], decays: Sequence[bool], moments: Pair, gradient: tf.Tensor, update: Update
    ) -> None:
        variables = {"m": moments[0].handle, "v": moments[1].handle, "weights": [each.handle for each in weights]}
        self._run("AdamW", **variables, gradient=gradient, update=tf.stack(update), decays=list(map(int, decays)))

    def downcast(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(x, self.dtype)

    def _run(self, name: str, **arguments: Any) -> Any:
        return self.ops(name, **arguments, threads=self.threads)

    def _activate(self, name: str, x: tf.Tensor, bias: tf.Tensor | None, gate: tf.Tensor | None) -> tf.Tensor:
        return shaped_like(self._run(name, x=x, bias=_optional(bias), gate=_optional(gate, x.dtype))[0], x)

    def _normalize(
        self,
        x: tf.Tensor,
        norm: Norm,
        dtype: tf.DType,
        residual: tf.Tensor | None = None,
        *,
        bias: tf.Tensor | None = None,
        mask: Mask | None = None,
        total_is_used: bool = False,
    ) -> list[tf.Tensor]:
        """Returns the norm of `dropout(x + bias) + residual` in `dtype`, and that sum in float32."""
        results = self._run(
            "Normalize",
            x=x,
            bias=_optional(bias),
            residual=left_out() if residual is None else residual,
            gamma=norm.scale,
            beta=_optional(norm.bias),
            Y=dtype,
            epsilon=norm.epsilon,
            centered=norm.centered,
            total_is_used=total_is_used,
            **_mask_arguments(mask),
        )
        return [shaped_like(each, x) for each in results]


def _optional(x: tf.Tensor | None, dtype: tf.DType = tf.float32) -> tf.Tensor:
    return left_out(dtype) if x is None else tf.cast(x, dtype)


def _dropout_arguments(site: DropoutSite | None, keys: tf.Tensor | None) -> dict[str, Any]:
    if not site:
        return {"keys": left_out(tf.uint32), "threshold": 0, "kept_scale": 1.0}
    return {"keys": keys + site.offset, "threshold": threshold(site.rate), "kept_scale": 1 / (1 - site.rate)}


def _mask_arguments(mask: Mask | None) -> dict[str, Any]:
    site, keys, positions = mask or (None, None, left_out(tf.int32))
    return _dropout_arguments(site, keys) | {"positions": positions}
