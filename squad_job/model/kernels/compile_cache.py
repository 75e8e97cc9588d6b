"""Caches what XLA compiles under --cache_dir, so that the same command need not compile it again."""

import importlib.metadata
import os
import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path

from squad_job.config.groups import PathSettings, SpeedSettings
from squad_job.config.paths import cache_dir_of
from squad_job.runtime.files import fingerprint
from squad_job.runtime.gpus import count_gpus, gpu_kinds, with_gpu_flags

_FLAGS = "TF_XLA_FLAGS"
_FREE_BYTES = 2 << 30  # TensorFlow fails a compilation that it cannot store.


def keep_compilations(speed: SpeedSettings, paths: PathSettings) -> None:
    """Turns on XLA's disk cache, unless the user has configured it. Call this before TensorFlow is imported."""
    given, on_gpu = os.environ.get(_FLAGS, ""), bool(count_gpus())
    if "persistent_cache" in given or speed.skip_xla or speed.eager or not (on_gpu or speed.batching == "packed"):
        return
    versions = [each.version for each in importlib.metadata.distributions(name="tensorflow")]
    with suppress(OSError):
        # TensorFlow's own cache key covers only the program, not the device, the version or the flags.
        settings = [with_gpu_flags(os.environ.get("XLA_FLAGS", "")), os.environ.get("NVIDIA_TF32_OVERRIDE")]
        key = fingerprint([versions, gpu_kinds() if on_gpu else _cpu_kind(), given, settings, speed.full_determinism])[
            :16
        ]
        folder = cache_dir_of(paths).absolute() / "compiled" / key
        if paths.overwrite_cache:
            shutil.rmtree(folder, ignore_errors=True)
            return  # Another rank may be about to remove it too.
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > _FREE_BYTES and "'" not in str(folder):
            cache_flags = f"--tf_xla_persistent_cache_directory='{folder}' --tf_xla_persistent_cache_device_types="
            os.environ[_FLAGS] = f"{given} {cache_flags}{'GPU' if on_gpu else 'CPU'}"


def _cpu_kind() -> list[str]:
    return [platform.machine(), *re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)[:1]]
