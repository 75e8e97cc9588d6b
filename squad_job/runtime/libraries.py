"""Configures other libraries, which must mostly be done before they are imported."""

import ctypes
import gc
import importlib.util
import logging
import os
import platform
import sys
import warnings
from contextlib import suppress

from squad_job.runtime.gpus import count_gpus


def choose_keras() -> None:
    """Makes `tf.keras` Keras 2, from the package tf_keras, as transformers' models need."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"


def avoid_triton_crash() -> None:
    """Imports Triton early or blocks it. transformers loads it via PyTorch, and its LLVM crashes after TensorFlow's."""
    transformers_skips_torch = os.environ.get("USE_TF") == "1" or os.environ.get("USE_TORCH") == "0"
    if transformers_skips_torch or "triton" in sys.modules or not importlib.util.find_spec("triton"):
        return
    if "tensorflow" in sys.modules:
        sys.modules["triton"] = None  # type: ignore[assignment]  # PyTorch then does without it.
    else:
        with suppress(ImportError):
            importlib.import_module("triton")


def quiet_libraries() -> None:
    """Silences other libraries, for the command line only. A variable that the user has set is left as it is."""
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
    """Sets libraries' speed and precision options, for the command line only. Call it before TensorFlow's import."""
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # Or recent GPUs would round fp32 products to 10 bits.
    if platform.machine() == "x86_64":  # TensorFlow leaves oneDNN off on CPUs without AVX-512, where it is faster too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Importing and tracing make millions of objects that live on, and each collection would search them all.
    gc.set_threshold(200_000, 20, 50)
    if not count_gpus():
        _keep_freed_memory()


def import_transformers_quickly() -> None:
    """Imports transformers with scikit-learn hidden, which saves a second. It is for the command line only."""
    if "sklearn" not in sys.modules:
        sys.modules["sklearn"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("transformers.utils")
        finally:
            del sys.modules["sklearn"]


def _keep_freed_memory() -> None:
    """Makes glibc keep freed memory. Otherwise each CPU step would page-fault all of its large tensors in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            mallopt(option, value)
        # The tokenizer's threads would queue for that one arena, and take twice as long as one thread does.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
