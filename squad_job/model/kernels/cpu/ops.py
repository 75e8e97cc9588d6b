"""Calls one library's C++ ops, and gives TensorFlow their gradients."""

from collections.abc import Collection
from functools import partial
from typing import Any

import tensorflow as tf

from squad_job.model.kernels.activations import gelu, silu, tanh_gelu

ACTIVATION_OPS = {gelu: "Gelu", tanh_gelu: "TanhGelu", silu: "Silu", tf.nn.relu: "Relu"}
_DROPOUT = ("threshold", "kept_scale", "threads")


def left_out(dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Returns the empty tensor that the C++ ops take in place of an optional input."""
    return tf.constant([], dtype)


def shaped_like(result: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Gives an op's result the static shape of x. The C++ ops infer no shapes."""
    result.set_shape(x.shape)
    return result


class Ops:
    def __init__(self, module: Any, prefix: str, matmul_dtypes: Collection[tf.DType]) -> None:
        self._module, self._prefix = module, prefix
        self.matmul_dtypes = matmul_dtypes  # the dtypes that the op Multiply supports on this processor
        gradients = {
            "AddBias": self._bias_gradient,
            "Attend": self._attention_gradient,
            "Drop": self._dropout_gradient,
            "Multiply": self._matmul_gradient,
            "Normalize": self._norm_gradient,
            "Rotate": self._rotation_gradient,
        } | dict.fromkeys(ACTIVATION_OPS.values(), self._activation_gradient)
        for name, gradient in gradients.items():
            getattr(module, prefix + name)  # Raises AttributeError if TensorFlow has not registered the op.
            tf.RegisterGradient(prefix + name)(partial(_for_given_inputs, gradient))

    def __call__(self, name: str, **arguments: Any) -> Any:
        """Runs an op on its inputs and attributes, by their names in `src/`."""
        return getattr(self._module, self._prefix + name)(**arguments)

    def _matmul_gradient(self, op: tf.Operation, dy: tf.Tensor) -> list[Any]:
        (a, b), transpose_a, transpose_b = op.inputs, op.get_attr("transpose_a"), op.get_attr("transpose_b")

        def product(like: tf.Tensor, left: tuple[tf.Tensor, bool], right: tuple[tf.Tensor, bool]) -> tf.Tensor:
            factors = {"a": left[0], "transpose_a": left[1], "b": right[0], "transpose_b": right[1]}
            return self("Multiply", **factors, Y=like.dtype, **_attributes(op, "T", "threads"))

        da = product(a, (b, transpose_b), (dy, True)) if transpose_a else product(a, (dy, False), (b, not transpose_b))
        db = product(b, (dy, True), (a, transpose_a)) if transpose_b else product(b, (a, not transpose_a), (dy, False))
        return [da, db]

    def _bias_gradient(self, op: tf.Operation, dy: tf.Tensor) -> list[Any]:
        return [dy, self("SumColumns", x=dy, **_attributes(op, "threads"))]

    def _activation_gradient(self, op: tf.Operation, dy: tf.Tensor, *_: tf.Tensor) -> list[Any]:
        slopes = {"x_slope": op.outputs[1], "gate_slope": op.outputs[2]}
        return list(self("ActivationGradient", dy=dy, **slopes, **_attributes(op, "threads")))

    def _dropout_gradient(self, op: tf.Operation, dy: tf.Tensor) -> list[Any]:
        return [self("Drop", x=dy, keys=op.inputs[1], positions=op.inputs[2], **_attributes(op, *_DROPOUT))]

    def _rotation_gradient(self, op: tf.Operation, dy: tf.Tensor) -> list[Any]:
        angles, backwards = {"cosines": op.inputs[1], "sines": op.inputs[2]}, not op.get_attr("backwards")
        return [self("Rotate", x=dy, **angles, backwards=backwards, **_attributes(op, "threads"))]

    def _norm_gradient(self, op: tf.Operation, d_normalized: tf.Tensor, d_total: tf.Tensor) -> list[Any]:
        attributes = _attributes(op, "X", "R", "epsilon", "centered", "total_is_used", *_DROPOUT)
        d_total = d_total if attributes["total_is_used"] else left_out()
        saved = {"total": op.outputs[1], "gamma": op.inputs[3], "keys": op.inputs[5], "positions": op.inputs[6]}
        return list(self("NormalizeGradient", d_normalized=d_normalized, d_total=d_total, **saved, **attributes))

    def _attention_gradient(self, op: tf.Operation, d_attended: tf.Tensor, _: tf.Tensor) -> list[Any]:
        names = ("query", "key", "value", "windows", "keys", "query_table", "key_table", "attended", "logs")
        saved = dict(zip(names, [*op.inputs, *op.outputs], strict=True))
        attributes = _attributes(op, "heads", "sliding_radius", "causal", *_DROPOUT)
        found = self("AttendGradient", **saved, d_attended=d_attended, **attributes)
        return [*found[:3], None, None, *found[3:]]


def _attributes(op: tf.Operation, *names: str) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in names}


def _for_given_inputs(gradient: Any, op: tf.Operation, *d_outputs: Any) -> list[Any]:
    """Calls `gradient`, which covers an op's first inputs. The later inputs, and any that were left out, get None."""
    found = gradient(op, *(None if each is None else tf.convert_to_tensor(each) for each in d_outputs))
    found += [None] * (len(op.inputs) - len(found))
    return [None if d is None or x.shape == [0] else shaped_like(d, x) for d, x in zip(found, op.inputs, strict=True)]
