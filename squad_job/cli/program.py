"""Starts a command's process, and turns each outcome into an exit code on every rank."""

import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from squad_job.config import Config
from squad_job.config.given import make_config, require_model_to_answer
from squad_job.distributed import failures, joining
from squad_job.distributed.cluster import Cluster
from squad_job.errors import Failure, GotWorse, InputError, Interrupted, JobError, Terminated
from squad_job.model.kernels.compile_cache import keep_compilations
from squad_job.runtime import devices, libraries, watchdog
from squad_job.runtime.gpus import count_gpus
from squad_job.runtime.launch import launched_as, may_have_other_ranks
from squad_job.runtime.log import start_log
from squad_job.runtime.signals import exit_at_once, on_stop_signals

log = logging.getLogger(__name__)

_EXIT_SECONDS = 20


def started(config: Config) -> Config:
    """Starts TensorFlow and joins the other ranks. Returns the config."""
    keep_compilations(config, config)
    if config.batching == "packed" and not count_gpus():  # Keep Horovod's poll short, as on a GPU.
        os.environ.setdefault(joining.CYCLE_VARIABLE, "1")
    with watchdog.watching(config.stall_timeout), watchdog.waiting_for_ranks():
        joining.start()
    if config.full_determinism:
        devices.make_deterministic(config.seed)
    libraries.import_transformers_quickly()
    return config


def started_to_answer(flags: dict[str, Any]) -> Config:
    """Checks the flags and does what `started` does, except that one process with an ONNX export needs none of it."""
    require_model_to_answer(flags)
    config = make_config(flags)
    from squad_job.model.files.finding import is_onnx_folder

    is_alone = not (may_have_other_ranks() or config.ensemble)
    return config if is_alone and is_onnx_folder(config.model_name_or_path) else started(config)


def on_rank_zero_with_workers(config: Config, work: Callable[..., Any]) -> Any:
    """Runs `work(workers)` on rank 0, while the other ranks share its forward passes."""
    from squad_job.inference.run_windows import lead

    with watchdog.watching(config.stall_timeout):
        return lead(joining.start().cluster if may_have_other_ranks() else Cluster(), work)


def require_one_process(command: str) -> None:
    if may_have_other_ranks():
        raise InputError(f"{command} is for one process. Run it without a launcher.")


def run_as_program(work: Callable[[], Any]) -> NoReturn:
    """Runs `work` on this rank, prints rank 0's result as JSON, and exits with the code for how it went."""
    libraries.quiet_libraries()
    libraries.tune_libraries()
    rank, size = launched_as()
    start_log(rank)
    # Outside the training loop, which has its own handlers, there is nothing to save. One of several ranks can be
    # waiting for the others in native code, where no Python handler would run.
    on_stop_signals(exit_at_once if size == 1 else signal.SIG_DFL)
    try:
        result = work()
        if result is not None and launched_as()[0] == 0:
            _print_json(result)
    except JobError as error:
        if isinstance(error, GotWorse) and launched_as()[0] == 0:
            _print_json(error.comparison)
        _fail(error)
    except BrokenPipeError:  # as under `| head`
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        _crash(error)
    _exit_together(0)


def _print_json(result: Any) -> None:
    """Prints in UTF-8, whatever the locale."""
    text = json.dumps(result, indent=2, ensure_ascii=False) + "\n"
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.flush()


def _fail(error: JobError) -> NoReturn:
    """Reports an expected error once: from rank 0 if all ranks have it, and otherwise from this rank."""
    is_a_stop = isinstance(error, Terminated | Interrupted)
    if is_a_stop:
        log.info("%s", error)
    # Before the ranks have joined, an error is in the flags or the install, which all ranks share.
    if error.on_all_ranks or not joining.has_joined() or not may_have_other_ranks():
        _exit_together(error.exit_code, None if is_a_stop else str(error))
    if not is_a_stop:
        _report(f"On rank {launched_as()[0]}: {error}")
    _exit_alone(error.exit_code)


def _crash(error: Exception) -> NoReturn:
    """Reports an unexpected error: with its traceback, or with advice if it came from Horovod or NCCL."""
    rank, cause = launched_as()[0], failures.collective_failure(error)
    again = "Run the same command again to resume."
    if cause is None:
        _report(f"Rank {rank} failed. {again}\n{''.join(traceback.format_exception(error)).rstrip()}")
    elif failures.means_a_lost_rank(cause):
        message = f"Rank {rank} stops because another rank has died or failed, or cannot be reached. {again}"
        _report(f"{message} Horovod says: {cause}", follows_another=True)
    elif failures.is_from_nccl(cause):
        check = "Unless another rank has died, set NCCL_DEBUG=WARN to see why. A container needs --shm-size 1g or more."
        _report(f"NCCL failed on rank {rank}: {cause}\n{check} {again}", follows_another=True)
    else:
        _report(
            f"A Horovod op failed on rank {rank}: {cause}\nCheck that all ranks have the same code, flags and files, "
            f"and that `squad-job doctor` passes on each host. {again}"
        )
    _exit_alone(1)


def _report(message: str, *, follows_another: bool = False) -> None:
    log.error("%s", message)
    Failure(message, follows_another).report()


def _exit_together(code: int, failure: str | None = None) -> NoReturn:
    """Exits after a barrier. The launcher kills all ranks once one fails, so rank 0 must print its error first."""
    on_stop_signals(signal.SIG_IGN)
    rank = launched_as()[0]
    if failure and rank == 0:
        _report(failure)
    has_failed_alone = joining.leave(failure)
    if has_failed_alone:  # Only in an elastic job, which can lose a rank.
        _report(f"Rank {rank} is refused, and the others go on without it: {failure}")
    # A tracker's client can wait for its server for ever as Python exits.
    last_resort = threading.Timer(_EXIT_SECONDS, _exit_alone, [code])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(code)


def _exit_alone(code: int) -> NoReturn:
    """Exits at once, without Horovod's shutdown, which would wait for ranks that are waiting for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
