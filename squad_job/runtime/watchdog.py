"""Ends a process that has stopped making progress, since a hung job holds its GPUs for ever."""

import faulthandler
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import IO

from squad_job.errors import FAILURE_FILE_VARIABLE, Failure
from squad_job.runtime import backstop
from squad_job.runtime.launch import launched_as

# A rank that is only waiting holds on a little longer, so that the log shows the hung rank first.
_WAITING_ALLOWANCE = 1.25
_ADVICE = "Run the same command again to resume. If the work is only slow, raise --stall_timeout."

_heartbeat = SimpleNamespace(beats=0, waiting=False)


def progress() -> None:
    _heartbeat.beats += 1


@contextmanager
def waiting_for_ranks() -> Iterator[None]:
    progress()
    was_waiting, _heartbeat.waiting = _heartbeat.waiting, True
    try:
        yield
    finally:
        progress()
        _heartbeat.waiting = was_waiting


@contextmanager
def watching(timeout: float) -> Iterator[None]:
    """Ends the process if it makes no progress for `timeout` seconds. With 0, it waits for ever."""
    if not timeout:
        yield
        return
    progress()
    rank, size = launched_as()
    done = threading.Event()
    with _start_backstop(timeout, rank) as process:
        arguments = [timeout, rank, size, threading.get_ident(), process.stdin, done]
        thread = threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            process.kill()


def _watch(timeout: float, rank: int, size: int, thread: int, to_backstop: IO[bytes], done: threading.Event) -> None:
    """Ends the process once `progress` has not been called for `timeout` seconds. Sends the backstop a byte a tick."""
    tick = backstop.tick_for(timeout)
    seen, idle = _heartbeat.beats, 0.0
    while not done.wait(tick):
        # Counted in ticks, as the clock also runs while a scheduler or Ctrl-Z has the whole job suspended.
        idle += tick
        if _heartbeat.beats != seen:
            seen, idle = _heartbeat.beats, 0.0
        with suppress(BrokenPipeError):  # This thread must go on without the backstop.
            to_backstop.write(backstop.NO_PROGRESS if idle else backstop.PROGRESS)
        waiting = _heartbeat.waiting and size > 1
        if idle >= timeout * (_WAITING_ALLOWANCE if waiting else 1):
            _report_and_exit(timeout, rank, waiting, thread)


def _start_backstop(timeout: float, rank: int) -> subprocess.Popen:
    """Starts the process that watches the watchdog's thread, which writes to its stdin."""
    faulthandler.register(backstop.SHOW_STACKS, 2)
    message = (
        f"Rank {rank} made no progress for {timeout:g} s (--stall_timeout), in a call that lets no other Python code "
        f"run, so it is killed. Its log shows where each thread was.\n{_ADVICE}"
    )
    report = [message, os.environ.get(FAILURE_FILE_VARIABLE, os.devnull), Failure(message).to_json()]
    command = [sys.executable, "-I", "-S", backstop.__file__, str(timeout), *report]
    # In a session of its own, it gets none of the signals that are meant for the job.
    return subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    )


def _report_and_exit(timeout: float, rank: int, waiting: bool, thread: int) -> None:
    frames = traceback.format_stack(sys._current_frames()[thread])
    cause = "It was waiting for the others, so one of them or the network has hung" if waiting else "It hung here"
    where = "".join(frames[-12:])
    message = f"Rank {rank} made no progress for {timeout:g} s (--stall_timeout). {cause}:\n{where}{_ADVICE}"
    threading.Timer(5, os._exit, [1]).start()  # The disk that has hung may be the one that takes the message.
    Failure(message).report()
    sys.stderr.write(f"\nerror: {message}\n")
    sys.stderr.flush()
    # The main thread may be stuck in native code, where no exception can reach it.
    os._exit(1)
