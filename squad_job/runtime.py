"""Starts TensorFlow for this rank: its Keras, its device, its threads and its log."""

import ctypes
import gc
import importlib.util
import logging
import os
import platform
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from squad_job import cluster as clusters
from squad_job import stack
from squad_job.cluster import Cluster
from squad_job.errors import InputError
from squad_job.hush import hushed

log = logging.getLogger(__name__)


def choose_keras() -> None:
    """transformers' models need Keras 2: TensorFlow 2.15's own, or the package tf_keras for a later one."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1" if importlib.util.find_spec("tf_keras") else "0"


def disarm_triton() -> None:
    """transformers imports an installed PyTorch, and so Triton, whose LLVM crashes if TensorFlow's is loaded first."""
    transformers_skips_torch = os.environ.get("USE_TF") == "1" or os.environ.get("USE_TORCH") == "0"
    if transformers_skips_torch or "triton" in sys.modules or not importlib.util.find_spec("triton"):
        return
    if "tensorflow" in sys.modules:
        sys.modules["triton"] = None  # type: ignore[assignment]  # PyTorch then does without it.
    else:
        with suppress(ImportError):
            importlib.import_module("triton")


def start_log() -> None:
    """Rank 0 speaks on stderr, unless the calling program has set up logging itself. Other ranks report errors."""
    logger = logging.getLogger("squad_job")
    if not logger.hasHandlers():
        logger.addHandler(_AboveTheBar())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    if clusters.launched_as()[0] != 0:
        logger.setLevel(logging.ERROR)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        with suppress(OSError):  # A closed terminal or a full log is no reason to lose a run.
            # In one write, or mpirun may put its prefix before the line's end.
            tqdm.write(f"{level}{self.format(record)}\n", file=sys.stderr, end="")


def quiet_libraries() -> None:
    """For a process that is ours alone. A variable that the user has set is left as it is."""
    defaults = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # transformers would spend seconds importing PyTorch wherever that is installed.
        "USE_TF": "1",
        "USE_TORCH": "0",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


def tune_libraries() -> None:
    """For a process that is ours alone, before TensorFlow is imported."""
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # Or recent GPUs would round fp32 products to 10 bits.
    if platform.machine() == "x86_64":  # TensorFlow leaves oneDNN off on CPUs without AVX-512, where it is faster too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Importing and tracing make millions of objects that live on, and each collection would search them all.
    gc.set_threshold(200_000, 20, 50)
    if not count_gpus():
        _keep_freed_memory()


def import_transformers_quickly() -> None:
    """For a process that is ours alone. If it sees scikit-learn, it spends a second importing that, for GLUE's sake."""
    if "sklearn" not in sys.modules:
        sys.modules["sklearn"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("transformers.utils")
        finally:
            del sys.modules["sklearn"]


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting its pages in again slows a CPU's every step."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            mallopt(option, value)
        # The tokenizer's threads would queue for that one arena, and take twice as long as one thread does.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@cache
def start() -> Cluster:
    """Joins the cluster and pins this rank's device. Call it before any variable is built."""
    choose_keras()
    disarm_triton()
    start_log()
    cluster = clusters.join()
    cluster.together(lambda: _claim_devices(cluster))
    cluster.together(partial(_require_own_gpus, cluster.gather(_gpu_identity()), cluster.rank))
    if not on_gpu() and shutil.which("nvidia-smi") and count_gpus():
        log.warning(
            "THIS HOST HAS A GPU THAT TENSORFLOW DOES NOT SEE, so the job runs on the CPU. `squad-job doctor` gives "
            "the fix. To choose the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    if stack.is_too_old_for(compute_capability()):
        log.warning("%s", stack.ADVICE)
    if on_gpu() and cluster.size > 1 and not cluster.has_nccl():
        log.warning(
            "THIS HOROVOD HAS NO NCCL: every gradient will cross the CPU, which is many times slower. "
            "`squad-job doctor` prints the command that builds it again."
        )
    return cluster


def _claim_devices(cluster: Cluster) -> None:
    with hushed():  # The current TensorFlow announces oneDNN as it is imported.
        import tensorflow as tf

    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # XLA's own kernels do not read it.
        tf.config.experimental.enable_tensor_float_32_execution(False)
    gpus = tf.config.get_visible_devices("GPU")
    # The launcher or the caller may already have bound each rank to a GPU of its own.
    bound = len(gpus) == 1 and ("CUDA_VISIBLE_DEVICES" in os.environ or len(tf.config.list_physical_devices("GPU")) > 1)
    if 0 < len(gpus) < cluster.local_size and not bound:
        raise InputError(f"This host has {cluster.local_size} ranks but {len(gpus)} GPUs. Start one rank for each GPU.")
    try:
        if gpus:
            mine = gpus[cluster.local_rank % len(gpus)]
            tf.config.set_visible_devices(mine, "GPU")
            tf.config.experimental.set_memory_growth(mine, True)
        elif not tf.config.threading.get_intra_op_parallelism_threads():
            threads = _my_cores(cluster.local_size)
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(min(threads, 4))
    except RuntimeError:  # The caller has initialised TensorFlow, so its choices stand.
        if len(gpus) > 1 and cluster.size > 1:
            raise InputError(
                f"TensorFlow is already initialised with {len(gpus)} GPUs in sight of one rank. Call load_model before "
                "any other TensorFlow work, or pin one GPU with tf.config.set_visible_devices."
            ) from None


def _gpu_identity() -> tuple[str, str, str | None] | None:
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    # Where Slurm has given each task a GPU of its own, all of them are called 0.
    if not gpus or {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"} & os.environ.keys():
        return None
    # All of SageMaker's hosts can have one name, so our launcher's is taken first.
    return os.environ.get("HOROVOD_HOSTNAME", platform.node()), gpus[0].name, os.environ.get("CUDA_VISIBLE_DEVICES")


def _require_own_gpus(identities: list[Any], rank: int) -> None:
    if identities[rank] and (sharing := identities.count(identities[rank])) > 1:
        raise InputError(
            f"{sharing} ranks would share one GPU (see CUDA_VISIBLE_DEVICES). Start one rank for each GPU."
        )


def _my_cores(local_size: int) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    granted = os.environ.get("SLURM_CPUS_PER_TASK") if "SLURM_STEP_NUM_TASKS" in os.environ else None
    return min(int(granted), allowed) if granted else max(allowed // local_size, 1)


def make_deterministic(seed: int) -> None:
    """For the rest of the process. NCCL reads its variables at its first collective."""
    import tensorflow as tf

    os.environ.setdefault("NCCL_ALGO", "Ring")  # Or it would choose by timing.
    tf.random.set_seed(seed)  # TensorFlow then refuses unseeded draws, such as those that build a model.
    tf.config.experimental.enable_op_determinism()


@cache
def wake_xla() -> None:
    """XLA announces its first compilation on stderr, whatever the log level. So a trivial one is made here.

    It is for the CPU: a GPU's compiler may be missing or broken, and what it says then must be seen.
    """
    import tensorflow as tf

    with hushed(only="Compiled cluster using XLA|before absl::InitializeLog"), tf.device("/CPU:0"):
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros([]))


def count_gpus() -> int:
    """Without starting TensorFlow."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(bool(name) and not name.startswith("-") for name in visible.replace(" ", "").split(","))
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU") for line in listing.splitlines())


def on_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def compute_capability() -> tuple[int, int]:
    """Of this rank's GPU, and (0, 0) with none."""
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    return tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0)) if gpus else (0, 0)


def fastest_precision(*, training: bool) -> str:
    if on_gpu():
        major = compute_capability()[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    cpu = Path("/proc/cpuinfo")
    has_bf16 = cpu.exists() and bool({"avx512_bf16", "amx_bf16"} & set(cpu.read_text().split()))
    return "bf16" if training and has_bf16 else "fp32"
