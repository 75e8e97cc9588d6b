"""Horovod as it is installed."""

import importlib.metadata
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Any

from squad_job.errors import InputError, first_line
from squad_job.runtime.log import filtered_stderr


def horovod_install_command() -> str:
    return shlex.join(["bash", str(Path(__file__).parents[2] / "install_horovod.sh"), sys.executable])


def import_horovod() -> Any:
    """Raises `InputError`, with the command that mends it, if Horovod is missing or was built for something else."""
    try:
        with filtered_stderr():
            import horovod.tensorflow as hvd
    except Exception as error:  # A build for another TensorFlow fails with TensorFlow's own errors.
        installed = importlib.util.find_spec("horovod") is not None
        reason = first_line(error)
        problem = f"does not load ({reason}). Build it again" if installed else "is missing. Build it"
        raise InputError(f"Horovod {problem}:\n  {horovod_install_command()}") from None
    return hvd


def horovod_build() -> str:
    hvd = import_horovod()
    features = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    return (
        f"{importlib.metadata.version('horovod')} with {', '.join(name for name, built in features.items() if built)}"
    )


def trial_allreduce() -> tuple[int, float]:
    """Goes through Horovod even in one process. Returns the ranks, and the sum of a 1 from each."""
    import tensorflow as tf

    hvd = import_horovod()
    hvd.init()
    return hvd.size(), float(hvd.allreduce(tf.ones([]), op=hvd.Sum))
