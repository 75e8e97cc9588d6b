"""Holds a contender in a process of its own, so that its libraries and its peak memory are its alone."""

import ctypes
import importlib
import json
import mmap
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.runtime import libraries

_POPULATE = 23  # MADV_POPULATE_WRITE
_libc = ctypes.CDLL(None)
_contender: Any = None
_used_heap: list[tuple[int, int]] = []


class Worker:
    peer_python = sys.executable
    reference_python = str(Path(__file__).parents[2] / ".venv-reference/bin/python")

    def __init__(self, name: str, *arguments: Any, checkout: Path | None = None, **options: Any) -> None:
        """`name` is MODULE.CLASS in this package, or in that of another checkout."""
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        own = self.reference_python if name.startswith("reference") else sys.executable
        with _spawning(self.peer_python if name.startswith("pytorch") else own, checkout):
            built = self._pool.submit(_build, name, arguments, options)
        built.result()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.timed(method, *arguments)[1]

    def timed(self, method: str, *arguments: Any) -> tuple[float, Any]:
        return self._pool.submit(_timed, method, arguments).result()

    def finish(self) -> float:
        """Returns the peak in GB: of the GPU's memory if there is one, else of the process's."""
        peak = self._pool.submit(_peak_bytes).result()
        self._pool.shutdown()
        return peak / 1e9


class ConfigOfWorker:
    """Arrives in a worker as the `Config` of its own checkout, with these settings."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple:
        return partial(Config, **self._settings), ()


@contextmanager
def _spawning(python: str, checkout: Path | None) -> Iterator[None]:
    """A spawned process is given its parent's `sys.path`, which must then be that of its own environment."""
    own_path = sys.path
    if python != sys.executable:
        sys.path = json.loads(subprocess.check_output([python, "-c", "import json, sys; print(json.dumps(sys.path))"]))
    sys.path = [str(checkout), *sys.path] if checkout else sys.path
    multiprocessing.set_executable(python)
    try:
        yield
    finally:
        sys.path = own_path


def _build(name: str, arguments: tuple, options: dict) -> None:
    global _contender
    module, kind = name.split(".")
    is_peer = module.startswith("pytorch")
    os.environ |= {"USE_TORCH": str(int(is_peer)), "USE_TF": str(int(not is_peer))}
    if module == "reference":  # TensorFlow 2.15 has Keras 2 built in. Other contenders need their share of a GPU.
        os.environ |= {"TF_USE_LEGACY_KERAS": "0", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    libraries.quiet_libraries()
    libraries.tune_libraries()  # Every contender gets the same allocator settings, and all TensorFlow ones oneDNN.
    _contender = getattr(importlib.import_module(f"{__package__}.{module}"), kind)(*arguments, **options)


def _timed(method: str, arguments: tuple) -> tuple[float, Any]:
    for address, size in _used_heap:  # Undoes the trim, so that a turn runs as it would in the middle of a long run.
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _POPULATE)
    began = time.perf_counter()
    result = getattr(_contender, method)(*arguments)
    seconds = time.perf_counter() - began
    _used_heap[:] = _resident_heap()
    _libc.malloc_trim(0)  # All the contenders' peaks would not fit in memory at once.
    return seconds, result


def _resident_heap() -> Iterator[tuple[int, int]]:
    """As addresses and sizes. TensorFlow reserves gigabytes more, which it never touches."""
    for edges in re.findall(r"^(\w+)-(\w+) .*\[heap\]$", Path("/proc/self/maps").read_text(), re.MULTILINE):
        first, beyond = (int(edge, 16) for edge in edges)
        pages = ctypes.create_string_buffer((beyond - first) // mmap.PAGESIZE)
        _libc.mincore(ctypes.c_void_p(first), ctypes.c_size_t(beyond - first), pages)
        for run in re.finditer(rb"\x01+", pages.raw):
            yield first + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE


def _peak_bytes() -> int:
    return _contender.gpu_peak_bytes() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
