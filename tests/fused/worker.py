"""The process that `Interpreter` starts. It reads launches from its input, and writes back their buffers."""

import importlib.util
import pickle
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

SOURCE = "squad_job.model.kernels.gpu.fused.source"


class Builder(interpreter.InterpreterBuilder):
    """Counts products, and fixes bfloat16, whose bits the interpreter would multiply as integers and cut short."""

    products = 0

    def create_dot(self, a, b, *others):
        self.products += 1
        return super().create_dot(self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32), *others)

    def cast_impl(self, source, wanted):
        data = source.data.view(ml_dtypes.bfloat16) if source.dtype.scalar == tl.bfloat16 else source.data
        if wanted.scalar == tl.bfloat16:
            return interpreter.TensorHandle(data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(wanted)), wanted.scalar)


def prepare_interpreter():
    """Returns the interpreter's builder, and removes the needless work that takes most of its time."""
    builder = interpreter.interpreter_builder
    builder.__class__ = Builder
    # It would check each integer operation for overflow, and then ignore the result.
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    # It would build a table of types for each value.
    of_number = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else of_number(kind.scalar)
    # It would patch the language again at each call of a function.
    interpreter._patch_lang(as_scalar)  # Any function whose module has imported the language will do.
    interpreter._patch_lang(tl.sum.fn)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda tensor: tensor.handle.data.item()  # Its own form fails on numpy 2.4.
    return builder


def make_mistake(right, wrong, folder):
    """Has the kernels imported from a changed copy of their source."""
    package = importlib.import_module(SOURCE)
    shutil.copytree(package.__path__[0], folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    (path,) = (path for path in Path(folder).glob("*.py") if right in path.read_text())
    path.write_text(path.read_text().replace(right, wrong))
    package.__path__[:] = [folder]


def as_scalar(value, kind):
    """Gives a number or an address its type. The interpreter would choose that by the value."""
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def serve():
    from squad_job.model.kernels.gpu.fused.build import argument_types, source_of

    builder = prepare_interpreter()
    while sys.stdin.buffer.peek(1):
        variant, grid, arrays, scalars = pickle.load(sys.stdin.buffer)
        arrays, kinds = [np.array(each, order="C") for each in arrays], list(argument_types(variant).values())
        given = [
            "*" + each.dtype.name.replace("bfloat", "bf").replace("float", "fp").replace("int", "") for each in arrays
        ]
        assert given == kinds[: len(arrays)], (given, kinds)
        values = [*(each.ctypes.data for each in arrays), *scalars]
        arguments = [as_scalar(*each) for each in zip(values, kinds[:-2], strict=True)]
        builder.products = 0
        with np.errstate(all="ignore"):  # Rows beyond a window may overflow, and are never stored.
            source_of(variant)[grid](*arguments, variant.rows, variant.columns)
        pickle.dump((arrays, builder.products), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as copy:
        if sys.argv[1:]:
            make_mistake(*sys.argv[1:], copy)
        serve()
