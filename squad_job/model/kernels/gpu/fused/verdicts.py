"""Decides whether this rank's GPU may run the fused kernels, by a check whose result is cached on disk.

The check runs in a subprocess, since a bad kernel or a failing compiler can crash its process.
"""

import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from squad_job.errors import InputError, JobError, first_line
from squad_job.model.kernels.compiling import jit
from squad_job.model.kernels.gpu.fused.check import find_fault
from squad_job.model.kernels.gpu.fused.variants import HEAD_DIMS, LayerSizes, built
from squad_job.runtime import devices, watchdog
from squad_job.runtime.files import fingerprint, read_json, write_json
from squad_job.runtime.gpus import gpu_kinds
from squad_job.version import VERSION

log = logging.getLogger(__name__)

VARIABLE = "SQUAD_JOB_GPU_KERNELS"
_FIRST_CAPABILITY = (8, 0)  # the oldest compute capability that XLA's Triton compiles for
_MOST_SECONDS = 600
_READY, _FOUND = "The device works.", "Found: "


class _Verdict(NamedTuple):
    fault: str | None
    is_final: bool = True  # A crash or an error may be temporary, as when memory is short, so it is not cached.


@cache
def may_fuse(sizes: LayerSizes, precision: str, cache_dir: Path | None) -> bool:
    """Returns whether the fused kernels can run this model on this device. If they fail their check, it warns."""
    if (choice := os.environ.get(VARIABLE, "")) not in ("", "unfused", "unchecked"):
        raise InputError(f"{VARIABLE} is {choice!r}. Set it to unfused or unchecked, or unset it.")
    if choice == "unfused" or sizes.head_dim > HEAD_DIMS[-1]:
        return False
    if choice == "unchecked":
        return True
    if devices.compute_capability() < _FIRST_CAPABILITY:
        return False
    fault = _cached_fault(sizes, precision, cache_dir) if cache_dir else _check(sizes, precision).fault
    if fault:
        log.warning(
            "The fused kernels failed their check on this GPU, so the job runs unfused, which is slower: %s", fault
        )
    return not fault


def _cached_fault(sizes: LayerSizes, precision: str, cache_dir: Path) -> str | None:
    """Returns what the check found wrong with the fused kernels, or None. It runs only if no result is cached."""
    software = [VERSION, tf.__version__, os.environ.get("XLA_FLAGS"), built()]
    key = fingerprint([software, gpu_kinds(), devices.compute_capability(), sizes, precision])
    path = cache_dir / "checked" / f"{key[:16]}.json"
    with suppress(InputError, KeyError, TypeError):
        fault = read_json(path)["fault"]
        return fault and f"{fault}. To check again, delete {path}"
    verdict = _check(sizes, precision)
    if verdict.is_final:
        with suppress(OSError, JobError):  # The cache may be read-only, and a `Predictor` may have none.
            path.parent.mkdir(exist_ok=True)
            write_json(path, {"fault": verdict.fault})
    return verdict.fault


def _check(sizes: LayerSizes, precision: str) -> _Verdict:
    log.info("Checking the fused kernels on this GPU")
    lines, status = _check_in_subprocess(sizes, precision)
    if _READY not in lines:  # In exclusive mode, or with its memory all taken, a GPU serves only this process.
        return _check_here(sizes, precision)
    if found := [line.removeprefix(_FOUND) for line in lines if line.startswith(_FOUND)]:
        return _Verdict(*json.loads(found[0]))
    return _Verdict(f"the check crashed or hung (status {status})", is_final=False)


def _check_here(sizes: LayerSizes, precision: str) -> _Verdict:
    try:
        return _Verdict(find_fault(sizes, precision))
    except tf.errors.OpError as error:
        return _Verdict(f"a kernel does not compile or run ({first_line(error)})", is_final=False)


def _check_in_subprocess(sizes: LayerSizes, precision: str) -> tuple[list[str], int]:
    """Runs `main` on this rank's GPU. Returns the lines that it printed, and its exit status."""
    visible, gpus = tf.config.get_visible_devices("GPU"), tf.config.list_physical_devices("GPU")
    command = [sys.executable, "-m", __name__, json.dumps([gpus.index(visible[0]), precision, sizes])]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}  # It imports what this process does.
    deadline = time.monotonic() + _MOST_SECONDS
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | paths
    ) as process:
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
                watchdog.progress()
        finally:
            process.kill()
        return process.communicate()[0].decode(errors="replace").splitlines(), process.returncode


def main() -> None:
    number, precision, fields = json.loads(sys.argv[1])
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[number], "GPU")
    devices.start_alone()
    jit(tf.negative, "ready")(tf.zeros([1 << 26])).numpy()  # Shows that this process can use the GPU at all.
    print(_READY, flush=True)
    print(_FOUND + json.dumps(_check_here(LayerSizes(*fields), precision)), flush=True)


if __name__ == "__main__":
    main()
