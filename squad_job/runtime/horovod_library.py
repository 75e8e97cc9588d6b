"""Imports and inspects the installed Horovod."""

import hashlib
import importlib.metadata
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Any

from squad_job.errors import InputError, first_line
from squad_job.runtime.log import filtered_stderr

_PACKAGE = Path(__file__).parents[1]


def horovod_install_command() -> str:
    return shlex.join(["bash", str(_PACKAGE / "install_horovod.sh"), sys.executable])


def has_our_patches() -> bool:
    """Returns whether the installed Horovod was built with this release's patches, which its version names."""
    patches = b"".join(path.read_bytes() for path in sorted(_PACKAGE.glob("horovod_patches/*.patch")))
    return importlib.metadata.version("horovod").endswith(f"+squadjob.p{hashlib.sha256(patches).hexdigest()[:8]}")


def import_horovod() -> Any:
    """Imports Horovod. If it is missing or does not load, the `InputError` gives the command that builds it."""
    try:
        with filtered_stderr():
            import horovod.tensorflow as hvd
    except Exception as error:  # A build for another TensorFlow fails with TensorFlow's own errors.
        installed = importlib.util.find_spec("horovod") is not None
        reason = first_line(error)
        problem = f"does not load ({reason}). Build it again" if installed else "is missing. Build it"
        raise InputError(f"Horovod {problem}:\n  {horovod_install_command()}") from None
    return hvd


def allreduce(hvd: Any, tensor: Any, name: str) -> Any:
    """Sums a tensor over the ranks, on the GPU if this rank has one. Left to choose, an eager call takes the CPU."""
    import tensorflow as tf

    device = "/GPU:0" if tf.config.get_visible_devices("GPU") and hvd.nccl_built() else "/CPU:0"
    name = f"HorovodAllreduce_{name}"  # `collective_failure` knows an error in a graph by its op's name.
    return hvd.allreduce(tensor, op=hvd.Sum, name=name, device_dense=device)
