"""Asks the driver about this host's GPUs, without starting TensorFlow."""

import os
import shutil
import subprocess
import sys


def count_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(name) and not name.startswith("-") for name in visible.replace(" ", "").split(","))
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU") for line in listing.splitlines())


def largest_gpu_memory() -> int:
    """In bytes. Where the driver does not tell, there is taken to be enough."""
    return max((int(line) << 20 for line in _query("memory.total") if line.strip().isdigit()), default=sys.maxsize)


def gpu_kinds() -> list[str]:
    """Returns the distinct names of this host's GPUs, each with the driver's version."""
    return sorted(set(_query("name,driver_version")))


def _query(fields: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.run(query, capture_output=True, text=True).stdout.splitlines() if shutil.which(query[0]) else []
