"""Joins this process to the other ranks, and takes it out again."""

import os
import time
from contextlib import AbstractContextManager
from functools import cache

from squad_job.errors import InputError, JobError
from squad_job.runtime import watchdog
from squad_job.runtime.cluster.collectives import Cluster
from squad_job.runtime.cluster.elastic import ElasticCluster
from squad_job.runtime.cluster.failures import collective_failure
from squad_job.runtime.cluster.launch import is_elastic_launch, launched_as
from squad_job.runtime.cluster.library import has_our_patches, horovod_install_command, import_horovod

CYCLE_VARIABLE = "HOROVOD_CYCLE_TIME"
_GLOO_TIMEOUT = "HOROVOD_GLOO_TIMEOUT_SECONDS"
_PARTING_SECONDS = 300


def watched(timeout: float) -> AbstractContextManager[None]:
    """Ends this rank if it makes no progress for `timeout` seconds."""
    return watchdog.watching(timeout, *launched_as())


@cache
def join() -> Cluster:
    """Joins the other ranks, if a launcher started any."""
    _, size = launched_as()
    if size == 1 and not is_elastic_launch():
        return Cluster()
    try:
        hvd = import_horovod()
    except InputError as error:
        raise InputError(f"Without Horovod, the {size} ranks would each train alone. {error}") from None
    # If Horovod's thread fails or ends a stall, only its log has the cause. The ops just say that it has shut down.
    os.environ.setdefault("HOROVOD_LOG_LEVEL", "error")
    import tensorflow as tf

    if not (has_gpus := bool(tf.config.list_physical_devices("GPU"))):
        # Horovod polls every millisecond by default, which takes a tenth of each core that a CPU rank computes on.
        os.environ.setdefault(CYCLE_VARIABLE, "10")
    if is_elastic_launch():
        if not has_our_patches():
            raise InputError(
                "This Horovod lacks the job's patches, so its elastic driver runs any code that is sent to its port "
                f"(CVE-2024-10190). Build it again on every host:\n  {horovod_install_command()}"
            )
        os.environ.setdefault(_GLOO_TIMEOUT, "60")  # Nothing else shows that a machine has vanished.
        os.environ["HOROVOD_ENABLE_ASYNC_COMPLETION"] = "0"  # It would let a failed allreduce reach the weights.
        return ElasticCluster(hvd)
    # Gloo's own 30 s is too short for a slow start. Our watchdog ends a real hang.
    os.environ[_GLOO_TIMEOUT] = str(7 * 24 * 3600)
    if has_gpus:  # Only the GPU waits for an allreduce, so the host can queue more work.
        os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")
        os.environ.setdefault(CYCLE_VARIABLE, "0.2")  # The host waits about this many ms for each gradient bucket.
    hvd.init()
    if hvd.size() != size:
        raise InputError(
            f"The launcher started {size} ranks, but Horovod sees {hvd.size()}. Start the job with horovodrun. "
            "mpirun and srun need a Horovod that was built with Open MPI installed, and srun also needs --mpi=pmix."
        )
    return Cluster(hvd.rank(), size, hvd.local_rank(), hvd.local_size(), hvd)


def has_joined() -> bool:
    return join.cache_info().currsize > 0


def part(failure: str | None) -> bool:
    """Calls `Cluster.part` before an exit. If the ranks cannot join, the others sleep so that rank 0 can print."""
    rank, size = launched_as()
    if size > 1 and not has_joined():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # No GPU is pinned yet, and joining needs none.
    with watched(_PARTING_SECONDS):
        try:
            return join().part(failure)
        except JobError:
            time.sleep(5 if rank else 0)
        except Exception as error:
            if not collective_failure(error):
                raise
    return False
