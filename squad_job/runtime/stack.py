"""This host's GPUs as they can be known without TensorFlow, and which TensorFlow suits them."""

import os
import re
import shutil
import subprocess
import sys

IS_CURRENT = sys.version_info >= (3, 12)
ADVICE = (
    "TensorFlow 2.15 has no native kernels for compute capability 9 and later, such as an H100's, and compiles them at "
    "each start. Use the current stack: Python 3.12 or later, or an image built with STACK=current."
)
# As clusters name their GPUs, and as AWS names the instances that have them.
_RECENT_GPU = re.compile(r"(?<![a-z0-9])(g?[hb][1-3]00|hopper|blackwell|ml\.(p[5-9]|g[7-9]))(?![0-9])", re.IGNORECASE)


def is_too_old_for(compute_capability: tuple[int, int]) -> bool:
    return not IS_CURRENT and compute_capability >= (9, 0)


def names_a_recent_gpu(text: str) -> bool:
    return bool(_RECENT_GPU.search(text))


def count_gpus() -> int:
    """Without starting TensorFlow."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(name) and not name.startswith("-") for name in visible.replace(" ", "").split(","))
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU") for line in listing.splitlines())


def largest_gpu_memory() -> int:
    """In bytes. Where the driver does not tell, there is taken to be enough."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True).stdout if shutil.which(query[0]) else ""
    return max((int(line) << 20 for line in listing.split("\n") if line.strip().isdigit()), default=sys.maxsize)
