"""Finds the built library of C++ ops that suits this processor."""

import ctypes
import logging
import os
import shlex
import sys
import threading
from functools import cache
from pathlib import Path

import tensorflow as tf

from squad_job.errors import InputError, first_line
from squad_job.model.kernels.cpu import build
from squad_job.model.kernels.cpu.ops import Ops

log = logging.getLogger(__name__)

VARIABLE = "SQUAD_JOB_CPU_KERNELS"  # names an instruction set, or `plain`
PLAIN = "plain"
_LOADING = threading.Lock()  # TensorFlow lets an op's gradient be registered only once.
_folder_name = cache(build.folder_name)  # It hashes all the source.
BUILD_COMMAND = f"{shlex.quote(sys.executable)} -m {build.__name__}"
MISSING = (
    "The CPU's kernels are not built for this machine and this release, so training on a CPU takes up to twice "
    f"as long, and more memory. Install a C++ compiler, and run: {BUILD_COMMAND}"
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
    if not (names := list(build.instruction_sets())):
        return []
    baseline, *others = names
    if not _path(baseline).exists():
        return []
    try:
        load(baseline)
    except (tf.errors.OpError, AttributeError) as error:  # as where it needs a later libc than this host has
        log.warning("The CPU's kernels do not load: %s", first_line(error))
        return []
    # A faster library might crash even as it is loaded, so ask the baseline one what the processor supports.
    return [baseline, *(name for name in others if _ask(baseline, f"runs_{name}"))]


def load(instruction_set: str) -> Ops:
    with _LOADING:
        return _loaded(instruction_set)


@cache
def _loaded(instruction_set: str) -> Ops:
    module = tf.load_op_library(str(_path(instruction_set)))
    types = [each for each in (tf.float32, tf.bfloat16) if _ask(instruction_set, "multiplies", each.as_datatype_enum)]
    return Ops(module, build.op_prefix(instruction_set), types)


def _ask(instruction_set: str, question: str, *arguments: int) -> bool:
    function = getattr(ctypes.CDLL(str(_path(instruction_set))), question)
    function.restype = ctypes.c_bool
    return function(*arguments)


def _path(instruction_set: str) -> Path:
    return build.BUILT / _folder_name() / f"{instruction_set}.so"
