"""Starts TensorFlow for this rank, on a GPU or on cores of its own, and says what that device can do."""

import logging
import math
import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from squad_job.errors import InputError
from squad_job.runtime.gpus import count_gpus, largest_gpu_memory, set_xla_flags
from squad_job.runtime.launch import launched_as
from squad_job.runtime.log import filtered_stderr

log = logging.getLogger(__name__)

_CGROUP = Path("/sys/fs/cgroup")  # where a container sees its own limits
_claim = SimpleNamespace(is_made=False, local_size=1)  # whether `claim` has run, and the ranks on this host


def claim(local_rank: int, local_size: int) -> None:
    """Gives this rank a GPU of its own, or else its share of the host's cores."""
    with filtered_stderr():  # TensorFlow announces oneDNN as it is imported.
        import tensorflow as tf

    _claim.is_made, _claim.local_size = True, local_size
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # XLA's own kernels do not read it.
        tf.config.experimental.enable_tensor_float_32_execution(False)
    gpus = tf.config.get_visible_devices("GPU")
    # The launcher or the caller may already have bound each rank to a GPU of its own.
    bound = len(gpus) == 1 and ("CUDA_VISIBLE_DEVICES" in os.environ or len(tf.config.list_physical_devices("GPU")) > 1)
    if 0 < len(gpus) < local_size and not bound:
        raise InputError(f"This host has {local_size} ranks but {len(gpus)} GPUs. Start one rank for each GPU.")
    try:
        if gpus:
            mine = gpus[local_rank % len(gpus)]
            tf.config.set_visible_devices(mine, "GPU")
            tf.config.experimental.set_memory_growth(mine, True)
        _use_own_cores()
    except RuntimeError:  # The caller has initialised TensorFlow, so its choices stand.
        if len(gpus) > 1 and launched_as()[1] > 1:
            raise InputError(
                f"TensorFlow is already initialised with {len(gpus)} GPUs in sight of one rank. Call load_model before "
                "any other TensorFlow work, or pin one GPU with tf.config.set_visible_devices."
            ) from None


def start_alone() -> None:
    """Starts TensorFlow for a process that joins no other ranks. It does nothing if `claim` has already done so."""
    if _claim.is_made:
        return
    set_xla_flags()
    with filtered_stderr():
        import tensorflow as tf

    with suppress(RuntimeError):  # The caller has initialised TensorFlow, so its choices stand.
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
        _use_own_cores()


def _use_own_cores() -> None:
    import tensorflow as tf

    if not (on_gpu() or tf.config.threading.get_intra_op_parallelism_threads()):
        threads = own_cores()
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(threads, 4))


def gpu_identity() -> tuple[str, str, str | None] | None:
    """Identifies this rank's GPU among all of the job's. Returns None if it has none, or if that cannot be told."""
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    # Where Slurm has given each task a GPU of its own, all of them are called 0.
    if not gpus or {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"} & os.environ.keys():
        return None
    # All of SageMaker's hosts can have one name, so our launcher's is taken first.
    return os.environ.get("HOROVOD_HOSTNAME", platform.node()), gpus[0].name, os.environ.get("CUDA_VISIBLE_DEVICES")


def require_own_gpu(identities: list[Any]) -> None:
    """Refuses to share a GPU, given every rank's `gpu_identity`."""
    if (mine := gpu_identity()) and (sharing := identities.count(mine)) > 1:
        raise InputError(
            f"{sharing} ranks would share one GPU (see CUDA_VISIBLE_DEVICES). Start one rank for each GPU."
        )


def warn_of_unseen_gpu() -> None:
    if not on_gpu() and shutil.which("nvidia-smi") and count_gpus():
        log.warning(
            "THIS HOST HAS A GPU THAT TENSORFLOW DOES NOT SEE, so the job runs on the CPU. `squad-job doctor` gives "
            "the fix. To choose the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )


def own_cores() -> int:
    """Returns this rank's share of the cores that its process, its container and its Slurm task may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed = min(allowed, _cpu_limit() or allowed)
    granted = os.environ.get("SLURM_CPUS_PER_TASK") if "SLURM_STEP_NUM_TASKS" in os.environ else None
    return min(int(granted), allowed) if granted else max(allowed // _claim.local_size, 1)


def _cpu_limit() -> int | None:
    """Returns a container's limit on its processor time, in whole cores. Version 1 of cgroups has it in two files."""
    paths = [_CGROUP / name for name in ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    words = [word for path in paths if path.is_file() for word in path.read_text().split()]
    return math.ceil(int(words[0]) / int(words[1])) if words and words[0].isdigit() else None


def op_threads() -> int:
    """Returns the number of threads that TensorFlow gives an op."""
    import tensorflow as tf

    return tf.config.threading.get_intra_op_parallelism_threads() or own_cores()


def make_deterministic(seed: int) -> None:
    """Makes TensorFlow and NCCL deterministic for the rest of the process. Call it before NCCL's first collective."""
    import tensorflow as tf

    os.environ.setdefault("NCCL_ALGO", "Ring")  # Or it would choose by timing.
    tf.random.set_seed(seed)  # TensorFlow then refuses unseeded draws, such as those that build a model.
    tf.config.experimental.enable_op_determinism()


@cache
def wake_xla() -> None:
    """Compiles a trivial function, to hide the notice that XLA prints at its first compilation at any log level.

    It is for the CPU: a GPU's compiler may be missing or broken, and what it says then must be seen.
    """
    import tensorflow as tf

    with filtered_stderr(only="Compiled cluster using XLA|before absl::InitializeLog"), tf.device("/CPU:0"):
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros([]))


def on_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def device_name() -> str:
    return "/GPU:0" if on_gpu() else "/CPU:0"


def on_the_host(function: Callable[[int], Any]) -> Callable[[int], Any]:
    """Keeps a caller's function off the GPU, where reading its result would wait for all the queued steps."""
    import tensorflow as tf

    def placed(argument: int) -> Any:
        with tf.device("/CPU:0"):
            return function(argument)

    return placed


def compute_capability() -> tuple[int, int]:
    """Returns the compute capability of this rank's GPU, or (0, 0) with none."""
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    return tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0)) if gpus else (0, 0)


def memory() -> int:
    """Returns the most bytes that this rank can have: its GPU's, or its share of the host's or the container's."""
    if on_gpu():
        return largest_gpu_memory()
    limits = [_CGROUP / name for name in ("memory.max", "memory/memory.limit_in_bytes")]
    given = [int(text) for path in limits if path.is_file() and (text := path.read_text().strip()).isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *given]) // _claim.local_size


def fastest_precision(*, training: bool) -> str:
    if on_gpu():
        major = compute_capability()[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    cpu = Path("/proc/cpuinfo")
    has_bf16 = cpu.exists() and bool({"avx512_bf16", "amx_bf16"} & set(cpu.read_text().split()))
    return "bf16" if training and has_bf16 else "fp32"
