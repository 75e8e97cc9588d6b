"""Joins this process to the other ranks, and takes it out again."""

import logging
import os
import time
from functools import cache, partial

from squad_job.distributed.cluster import Cluster
from squad_job.distributed.elastic import ElasticWorld
from squad_job.distributed.failures import collective_failure
from squad_job.distributed.world import World
from squad_job.errors import InputError, JobError
from squad_job.runtime import devices, libraries, watchdog
from squad_job.runtime.gpus import set_xla_flags
from squad_job.runtime.horovod_library import has_our_patches, horovod_install_command, import_horovod
from squad_job.runtime.launch import is_elastic_launch, launched_as
from squad_job.runtime.log import start_log

log = logging.getLogger(__name__)

CYCLE_VARIABLE = "HOROVOD_CYCLE_TIME"
_GLOO_TIMEOUT = "HOROVOD_GLOO_TIMEOUT_SECONDS"
_LEAVING_SECONDS = 300


@cache
def start() -> World:
    """Starts TensorFlow, joins the other ranks and claims this rank's device. Call it before any variable is built."""
    libraries.choose_keras()
    libraries.avoid_triton_crash()
    set_xla_flags()
    start_log(launched_as()[0])
    world = join()
    world.arrive(partial(devices.claim, world.cluster.local_rank, world.cluster.local_size))
    cluster = world.cluster
    identities = cluster.gather(devices.gpu_identity())
    with cluster.sharing_errors():
        devices.require_own_gpu(identities)
    devices.warn_of_unseen_gpu()
    if devices.on_gpu() and cluster.size > 1 and not cluster.has_nccl():
        log.warning(
            "THIS HOROVOD HAS NO NCCL: every gradient will cross the CPU, which is many times slower. "
            "`squad-job doctor` prints the command that builds it again."
        )
    return world


@cache
def join() -> World:
    """Joins the other ranks, if a launcher started any."""
    _, size = launched_as()
    if size == 1 and not is_elastic_launch():
        return World(Cluster())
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
        return ElasticWorld(hvd)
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
    return World(Cluster(hvd.rank(), size, hvd.local_rank(), hvd.local_size(), hvd))


def has_joined() -> bool:
    return join.cache_info().currsize > 0


def leave(failure: str | None) -> bool:
    """Calls `World.leave` before an exit. If the ranks cannot join, the others sleep so that rank 0 can print."""
    rank, size = launched_as()
    if size > 1 and not has_joined():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # No GPU is pinned yet, and joining needs none.
    with watchdog.watching(_LEAVING_SECONDS):
        try:
            return join().leave(failure)
        except JobError:
            time.sleep(5 if rank else 0)
        except Exception as error:
            if not collective_failure(error):
                raise
    return False
