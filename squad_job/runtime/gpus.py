"""Asks the driver about this host's GPUs, and sets XLA's flags for them, without starting TensorFlow."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache

_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader,nounits")
# Autotuning is off. It takes each rank minutes, and lets ranks choose kernels that round differently.
GPU_FLAGS = {
    "--xla_gpu_enable_triton_gemm": "false",  # cuBLAS does the matrix products.
    "--xla_gpu_autotune_level": "0",
    "--xla_gpu_experimental_enable_fusion_autotuner": "false",
}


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


def with_gpu_flags(given: str) -> str:
    """Adds `GPU_FLAGS` to a value of XLA_FLAGS, except those that it already sets."""
    return " ".join([*(f"{name}={value}" for name, value in GPU_FLAGS.items() if name not in given), given]).strip()


def set_xla_flags() -> None:
    """Sets XLA_FLAGS on a host with a GPU. XLA reads it once, before its first compilation."""
    if count_gpus():
        os.environ["XLA_FLAGS"] = with_gpu_flags(os.environ.get("XLA_FLAGS", ""))
