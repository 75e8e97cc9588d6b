"""Asks the driver about this host's GPUs, without starting TensorFlow."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache

_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader,nounits")


def count_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(name) and not name.startswith("-") for name in visible.replace(" ", "").split(","))
    return len(_gpus())


def largest_gpu_memory() -> int:
    """Returns the largest GPU's memory in bytes, or `sys.maxsize` if the driver does not report it."""
    return max((int(mebibytes) << 20 for _, mebibytes in _gpus() if mebibytes.isdigit()), default=sys.maxsize)


def gpu_kinds() -> list[str]:
    """Returns the distinct names of this host's GPUs, each with the driver's version."""
    return sorted({kind for kind, _ in _gpus()})


@cache
def _gpus() -> list[tuple[str, str]]:
    """Returns "NAME, DRIVER" and the memory in MiB for each GPU. nvidia-smi prints its errors on stdout too."""
    output = subprocess.run(_QUERY, capture_output=True, text=True).stdout if shutil.which(_QUERY[0]) else ""
    return re.findall(r"^(.+, [\d.]+), (.+)$", output, re.MULTILINE)
