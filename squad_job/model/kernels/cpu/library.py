"""Loads the built library of C++ ops that suits this processor, and gives TensorFlow the ops' gradients."""

import ctypes
import logging
import os
import shlex
import sys
import threading
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from squad_job.errors import InputError, first_line
from squad_job.model.kernels.cpu import build
from squad_job.model.kernels.operands import gelu, silu, tanh_gelu

log = logging.getLogger(__name__)

VARIABLE = "SQUAD_JOB_CPU_KERNELS"  # names an instruction set, or `plain`
PLAIN = "plain"
ACTIVATION_OPS = {gelu: "Gelu", tanh_gelu: "TanhGelu", silu: "Silu", tf.nn.relu: "Relu"}
_DROPOUT = ("threshold", "kept_scale", "threads")  # attributes of each op that applies dropout
_LOADING = threading.Lock()  # TensorFlow lets an op's gradient be registered only once.
_folder_name = cache(build.folder_name)  # It hashes all the source.
BUILD_COMMAND = f"{shlex.quote(sys.executable)} -m {build.__name__}"
MISSING = (
    "The CPU's kernels are not built for this machine and this release, so training on a CPU takes up to three "
    f"times as long, and more memory. Install a C++ compiler, and run: {BUILD_COMMAND}"
)


def chosen() -> str:
    """Returns the instruction set to use: the one that the user names, or else the fastest, or else `plain`."""
    usable = [PLAIN, *runnable()]
    name = os.environ.get(VARIABLE) or usable[-1]
    if name not in usable:
        raise InputError(
            f"{VARIABLE} is {name!r}, but only these run here: {', '.join(usable)}. Name one, or unset it."
        )
    return name


@cache
def warn_if_missing() -> None:
    if not (runnable() or os.environ.get(VARIABLE)):
        log.warning(MISSING)


@cache
def runnable() -> list[str]:
    """Returns the instruction sets that are built and that this processor has, the slowest first."""
    names = list(build.instruction_sets())
    if not (names and _path(names[0]).exists()):
        return []
    baseline, *others = names
    try:
        load(baseline)
    except (tf.errors.OpError, AttributeError) as error:  # as where it needs a later libc than this host has
        log.warning("The CPU's kernels do not load: %s", first_line(error))
        return []
    # A faster library might crash even as it is loaded, so ask the baseline one what the processor supports.
    return [baseline, *(name for name in others if _call_predicate(baseline, f"runs_{name}"))]


def load(instruction_set: str) -> "Ops":
    with _LOADING:
        return _loaded(instruction_set)


@cache
def _loaded(instruction_set: str) -> "Ops":
    module = tf.load_op_library(str(_path(instruction_set)))
    types = [t for t in (tf.float32, tf.bfloat16) if _call_predicate(instruction_set, "multiplies", t.as_datatype_enum)]
    return Ops(module, build.op_prefix(instruction_set), types)


def _call_predicate(instruction_set: str, c_function: str, *arguments: int) -> bool:
    function = getattr(ctypes.CDLL(str(_path(instruction_set))), c_function)
    function.restype = ctypes.c_bool
    return function(*arguments)


def _path(instruction_set: str) -> Path:
    return build.BUILT / _folder_name() / f"{instruction_set}.so"


def left_out(dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Returns the empty tensor that the C++ ops take in place of an optional input."""
    return tf.constant([], dtype)


def shaped_like(result: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Gives an op's result the static shape of x. The C++ ops infer no shapes."""
    result.set_shape(x.shape)
    return result


class Ops:
    """One library's ops. The constructor registers their gradients."""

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
