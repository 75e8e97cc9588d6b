"""XLA's flags for a GPU, which the job and the benchmarks share."""

import os

from squad_job.runtime.gpus import count_gpus

# Autotuning is off. It takes each rank minutes, and lets ranks choose kernels that round differently.
GPU_FLAGS = {
    "--xla_gpu_enable_triton_gemm": "false",  # cuBLAS does the matrix products.
    "--xla_gpu_autotune_level": "0",
    "--xla_gpu_experimental_enable_fusion_autotuner": "false",
}


def with_gpu_flags(given: str) -> str:
    """Adds `GPU_FLAGS` to a value of XLA_FLAGS, except those that it already sets."""
    return " ".join([*(f"{name}={value}" for name, value in GPU_FLAGS.items() if name not in given), given]).strip()


def apply() -> None:
    """Sets XLA_FLAGS on a host with a GPU. XLA reads it once, before its first compilation."""
    if count_gpus():
        os.environ["XLA_FLAGS"] = with_gpu_flags(os.environ.get("XLA_FLAGS", ""))
