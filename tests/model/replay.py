"""Records calls of the CPU's ops, spoils them, and runs them again in replay.cc."""

import io
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from squad_job.model.kernels.cpu import build
from squad_job.model.kernels.cpu.library import Ops


class Call(NamedTuple):
    name: str
    inputs: dict  # arrays, in the op's order. A variable is its value before the call.
    attributes: dict
    results: list  # the outputs, or the variables' values after the call


def _value(x):
    is_variable = getattr(x, "dtype", None) == tf.resource
    return (tf.raw_ops.ReadVariableOp(resource=x, dtype=tf.float32) if is_variable else tf.constant(x)).numpy()


@contextmanager
def recording(instruction_set):
    """Gives a list that fills with the calls that are run eagerly."""
    calls, run = [], Ops.__call__

    def record(ops, name, **given):
        declared = op_def_registry.get(build.op_prefix(instruction_set) + name).input_arg
        inputs = {each.name: tf.nest.map_structure(_value, given[each.name]) for each in declared}
        if name == "AdamW":
            inputs["decays"] = np.int32(inputs["decays"])
        outputs = run(ops, name, **given)
        results = [given["m"], given["v"], *given["weights"]] if name == "AdamW" else tf.nest.flatten(outputs)
        attributes = {key: value for key, value in given.items() if key not in inputs}
        calls.append(Call(name, inputs, attributes, list(map(_value, results))))
        return outputs

    with mock.patch.object(Ops, "__call__", record):
        yield calls


def run_in_tensorflow(ops, call):
    inputs = dict(call.inputs)
    if call.name == "AdamW":
        variables = tf.nest.map_structure(tf.Variable, {key: inputs[key] for key in ("m", "v", "weights")})
        inputs |= tf.nest.map_structure(lambda variable: variable.handle, variables)
    return ops(call.name, **inputs, **call.attributes)


def spoiled(call):
    """Yields the call with each input in turn of a wrong shape, with wrong windows, and with wrong attributes."""
    for key, x in call.inputs.items():
        if key == "weights":
            yield call._replace(inputs=call.inputs | {key: [*x, x[0]]})
            continue
        grown = [np.pad(x, [(0, n == axis) for n in range(x.ndim)]) for axis in range(x.ndim)]
        for wrong in [*grown, x[1:], x[..., 1:], x[..., :0], x[None], x.ravel(), np.zeros((), x.dtype)]:
            yield call._replace(inputs=call.inputs | {key: wrong})
    for column in range(3 * ("windows" in call.inputs)):
        for size in (-1, 0, 1000, 2**31 - 1, -(2**31)):
            windows = call.inputs["windows"].copy()
            windows[windows[:, 1].argmax(), column] = size
            yield call._replace(inputs=call.inputs | {"windows": windows})
    for key in {"heads", "sliding_radius", "threads", "threshold"} & call.attributes.keys():
        for value in (-1, 0, 3, 2**40):
            yield call._replace(attributes=call.attributes | {key: value})


def compile_program(target, compiler, *flags):
    sources = [path for path in build.SOURCES.glob("*.cc") if path.name != "tensorflow.cc"]
    unit = "".join(f'#include "{path}"\n' for path in [*sources, Path(__file__).with_suffix(".cc")])
    command = [compiler, *build.FLAGS, *flags, "-I", build.SOURCES, "-o", target, "-x", "c++", "-"]
    subprocess.run(command, input=unit, text=True, check=True)
    return target


def replay(command, calls):
    """Returns each call's results as bytes, or None where it was refused."""
    finished = subprocess.run(command, input=b"".join(map(_encoded, calls)), capture_output=True)
    assert (finished.returncode, finished.stderr.decode()) == (0, "")
    output = io.BytesIO(finished.stdout)

    def results():
        status, rest = output.readline().split(maxsplit=1)
        return [output.read(int(output.readline())) for _ in range(int(rest))] if status == b"ok" else None

    return [results() for _ in calls]


def _encoded(call):
    attributes = call.attributes | {"N": len(call.inputs.get("weights", []))}
    numbers = [f"{key} {float(getattr(value, 'as_datatype_enum', value))}" for key, value in attributes.items()]
    arrays = tf.nest.flatten(list(call.inputs.values()))
    parts = [" ".join([call.name, str(len(numbers)), *numbers, str(len(arrays)), ""]).encode()]
    for x in arrays:
        header = " ".join(map(str, [tf.as_dtype(x.dtype).as_datatype_enum, x.ndim, *x.shape]))
        parts += [f" {header}\n".encode(), x.tobytes()]
    return b"".join(parts)
