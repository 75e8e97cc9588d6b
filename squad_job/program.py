"""A process that is ours alone: how it starts, and how each outcome becomes an exit code on every rank."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from squad_job import cluster, runtime, watchdog
from squad_job.config import Config
from squad_job.errors import Interrupted, JobError, Terminated
from squad_job.flags import make_config
from squad_job.xla_cache import keep_compilations

log = logging.getLogger(__name__)

_EXIT_SECONDS = 20


def started(flags: dict[str, Any]) -> Config:
    """Checks the flags, then starts TensorFlow and meets the other ranks."""
    config = make_config(flags)
    keep_compilations(config)
    if config.batching == "packed":  # On a CPU too, it runs as on a GPU, where a step cannot wait for a slow poll.
        os.environ.setdefault(cluster.CYCLE_VARIABLE, "1")
    with watchdog.watching(config.stall_timeout, *cluster.launched_as()), watchdog.waiting_for_ranks():
        runtime.start()
    runtime.import_transformers_quickly()
    return config


def run_as_program(work: Callable[[], Any]) -> NoReturn:
    """Runs `work` on this rank, prints rank 0's result as JSON, and exits with the code for how it went."""
    runtime.quiet_libraries()
    runtime.tune_libraries()
    runtime.start_log()
    # Outside the training loop, which has its own handlers, there is nothing to save.
    for number in (signal.SIGTERM, signal.SIGINT):
        # A rank can be waiting for the others in native code, where no Python handler would run.
        alone = cluster.launched_as()[1] == 1
        signal.signal(number, (lambda number, _: os._exit(128 + number)) if alone else signal.SIG_DFL)
    try:
        result = work()
        if result is not None and cluster.launched_as()[0] == 0:
            _print_json(result)
    except JobError as error:
        _fail(error)
    except BrokenPipeError:  # as under `| head`
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        _crash(error)
    _leave_together(0)


def _print_json(result: Any) -> None:
    """In UTF-8, whatever the locale."""
    text = json.dumps(result, indent=2, ensure_ascii=False) + "\n"
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.flush()


def _fail(error: JobError) -> NoReturn:
    rank, size = cluster.launched_as()
    # Before the ranks have met, an error is in the flags or the install, which all ranks share.
    if not (error.on_all_ranks or size == 1 or not cluster.has_joined()):
        log.error("On rank %d: %s", rank, error)
        _leave_alone(error.exit_code)
    if rank == 0:
        log.log(logging.INFO if isinstance(error, Terminated | Interrupted) else logging.ERROR, "%s", error)
    _leave_together(error.exit_code)


def _crash(error: Exception) -> NoReturn:
    rank, _ = cluster.launched_as()
    cause = cluster.collective_failure(error)
    if cause is None:
        log.error("Rank %d failed. Run the same command again to resume.", rank, exc_info=error)
    elif cluster.means_a_lost_rank(cause):
        log.error(
            "Rank %d stops because another rank has died or failed, or cannot be reached. Run the same command again "
            "to resume. Horovod says: %s",
            *(rank, cause),
        )
    else:
        log.error(
            "A Horovod op failed on rank %d: %s\nCheck that all ranks have the same code, flags and files, and that "
            "`squad-job doctor` passes on each host. Then run the same command again to resume.",
            *(rank, cause),
        )
    _leave_alone(1)


def _leave_together(code: int) -> NoReturn:
    """The launcher kills every rank as soon as one fails, so none leaves before rank 0 has had its say."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    cluster.part()
    # A tracker's client can wait for its server for ever as Python exits.
    last_resort = threading.Timer(_EXIT_SECONDS, _leave_alone, [code])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(code)


def _leave_alone(code: int) -> NoReturn:
    """Skips Horovod's shutdown, which would wait for ranks that are waiting for us."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
