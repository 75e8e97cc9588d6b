"""`doctor`: checks the install, and gives the fix for each problem."""

import importlib
import importlib.metadata
import platform
import shutil
from collections.abc import Callable
from functools import partial

from squad_job.config.flags import Parser
from squad_job.config.given import is_on
from squad_job.distributed import joining
from squad_job.errors import JobError, first_line
from squad_job.runtime import devices
from squad_job.runtime.horovod_library import allreduce, has_our_patches, horovod_install_command, import_horovod
from squad_job.runtime.launch import launched_as
from squad_job.runtime.log import filtered_stderr
from squad_job.runtime.plugins import install_command

# The module to import, and the versions that work together.
_PACKAGES = {
    "tensorflow": ("tensorflow", "2.22."),
    "tf-keras": ("tf_keras", "2.22."),
    "transformers": ("transformers.modeling_tf_utils", "4.57."),
}
_NUMPY = "numpy<2.6"  # A reinstall would also take the newest numpy, with which TensorFlow cannot be imported.


class _Warning(Exception):
    """A warning: the job runs, but more slowly or with fewer features than it could."""


def run(argv: list[str]) -> None:
    parser = Parser("squad-job doctor", description="Check the install, and give the fix for each problem.")
    parser.add_switch("self_test", "Also check the fast paths against the stock model on this device, and time them.")
    parser.add_settings(only=("model_name_or_path",))
    flags = parser.parse(argv)
    packages = {name: partial(_package, name) for name in _PACKAGES}
    problems = _run_checks({"python": platform.python_version, **packages})
    if not problems:  # The rest needs TensorFlow.
        problems = _run_checks({"devices": _devices, "cpu kernels": _cpu_kernels, "horovod": _horovod})
    if problems:
        raise JobError(f"The install has problems with: {', '.join(problems)}. Each fix is given above.")
    if is_on(flags, "self_test"):
        from squad_job.cli.self_test import self_test

        self_test(flags.get("model_name_or_path"))


def _run_checks(checks: dict[str, Callable[[], str]]) -> list[str]:
    """Prints what each check finds, and returns the names of those that fail."""
    problems = []
    for name, check in checks.items():
        try:
            status, finding = "ok", check()
        except _Warning as warning:
            status, finding = "warning", str(warning)
        except JobError as problem:
            status, finding = "PROBLEM", str(problem)
            problems.append(name)
        if launched_as()[0] == 0:
            print(f"{status:8}{name:18} {finding}\n", end="", flush=True)
    return problems


def _package(name: str) -> str:
    module, wanted = _PACKAGES[name]
    fix = f"Run: pip install --force-reinstall '{name}=={wanted}*' '{_NUMPY}'"
    if name == "tensorflow" and _version("tensorflow") and _version("tensorflow-cpu"):
        raise JobError(f"tensorflow-cpu is installed too, and the two overwrite each other. Uninstall both. {fix}")
    version = _version(name)
    if version is None or not version.startswith(wanted):
        raise JobError(f"{f'is {version}, but must be {wanted}x' if version else 'is missing'}. {fix}")
    try:
        with filtered_stderr():
            importlib.import_module(module)
    except Exception as error:  # A broken install can raise anything.
        reason = first_line(error)
        raise JobError(f"{version} does not import ({reason}). `pip check` lists conflicts. {fix}") from None
    return version


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _devices() -> str:
    import tensorflow as tf

    gpus = [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.list_physical_devices("GPU")]
    joining.start()
    names = ", ".join(gpu.get("device_name", "GPU") for gpu in gpus) or "CPU only"
    if not gpus and shutil.which("nvidia-smi"):
        raise _Warning(f"nvidia-smi is here, but TensorFlow sees no GPU. For CUDA, run: {install_command('gpu')}")
    return f"{names}; --precision auto trains in {devices.fastest_precision(training=True)}"


def _cpu_kernels() -> str:
    from squad_job.model.kernels.cpu import library

    if devices.on_gpu():
        return "not needed on a GPU"
    if not library.runnable():
        raise _Warning(library.MISSING)
    threads = devices.op_threads()
    return f"{library.chosen()}, on {threads} {'thread' if threads == 1 else 'threads'}"


def _horovod() -> str:
    import tensorflow as tf

    try:
        hvd = import_horovod()
    except JobError as error:
        if _version("horovod"):
            raise
        raise _Warning(f"The job can run in one process only. {error}") from None
    features = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    build = f"{_version('horovod')} with {', '.join(name for name, built in features.items() if built)}"
    hvd.init()  # A process that is alone has not done so.
    ranks, total = hvd.size(), float(allreduce(hvd, tf.constant([1.0]), "trial").numpy()[0])
    if total != ranks:
        raise JobError(f"{build}: {ranks} ones summed to {total}. Build it again:\n  {horovod_install_command()}")
    if devices.on_gpu() and not features["NCCL"]:
        raise _Warning(
            f"{build}: without NCCL, gradients cross the CPU. Install nvcc and NCCL's headers (or set "
            f"HOROVOD_NCCL_HOME), and run:\n  {horovod_install_command()}"
        )
    if not has_our_patches():
        raise _Warning(
            f"{build}: it lacks this release's patches, without which an elastic job is unsafe and is refused. Build "
            f"it again:\n  {horovod_install_command()}"
        )
    device = "GPU" if devices.on_gpu() else "CPU"
    return f"{build}; an allreduce over {ranks} {'rank' if ranks == 1 else 'ranks'} on the {device} is right"
