"""Ends a process that has stopped making progress, since a hung job holds its GPUs for ever."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from squad_job.errors import Failure

# A rank that is only waiting holds on a little longer, so that the log shows the hung rank first.
_WAITING_ALLOWANCE = 1.25


@dataclass
class _Pulse:
    beats: int = 0
    waiting: bool = False


_pulse = _Pulse()


def progress() -> None:
    _pulse.beats += 1


@contextmanager
def waiting_for_ranks() -> Iterator[None]:
    progress()
    _pulse.waiting = True
    try:
        yield
    finally:
        progress()
        _pulse.waiting = False


@contextmanager
def watching(timeout: float, rank: int, size: int) -> Iterator[None]:
    done = threading.Event()
    watched = threading.get_ident()

    def watch() -> None:
        tick = min(timeout / 20, 1)
        seen, idle = _pulse.beats, 0.0
        while not done.wait(tick):
            # Counted in ticks, as the clock also runs while a scheduler or Ctrl-Z has the whole job suspended.
            idle += tick
            if _pulse.beats != seen:
                seen, idle = _pulse.beats, 0.0
            waiting = _pulse.waiting and size > 1
            if idle >= timeout * (_WAITING_ALLOWANCE if waiting else 1):
                _give_up(timeout, rank, waiting, watched)

    progress()
    if timeout:
        threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _give_up(timeout: float, rank: int, waiting: bool, thread: int) -> None:
    frames = traceback.format_stack(sys._current_frames()[thread])
    cause = "It was waiting for the others, so one of them or the network has hung" if waiting else "It hung here"
    message = (
        f"Rank {rank} made no progress for {timeout:g} s (--stall_timeout). {cause}:\n{''.join(frames[-12:])}"
        "Run the same command again to resume. If the work is only slow, raise --stall_timeout."
    )
    threading.Timer(5, os._exit, [1]).start()  # The disk that has hung may be the one that takes the message.
    Failure(message).report()
    sys.stderr.write(f"\nerror: {message}\n")
    sys.stderr.flush()
    # The main thread may be stuck in native code, where no exception can reach it.
    os._exit(1)
