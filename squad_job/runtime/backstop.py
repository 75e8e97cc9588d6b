"""Kills its parent process if the watchdog's thread cannot, because the hung call holds the GIL.

Usage: python -I backstop.py TIMEOUT MESSAGE FAILURE_FILE FAILURE

faulthandler's own timer needs no second process, but it would also end a job that had only been suspended.
This runs as a script, and imports only the standard library, so that it starts at once.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

# What the watchdog's thread writes to our stdin at each tick.
PROGRESS, NO_PROGRESS = b"+", b"."
SHOW_STACKS = signal.SIGVTALRM  # The parent has given it to faulthandler.
_LONGEST_SILENCE = 5  # A thread that has written within so many seconds can still end the job itself.


def tick_for(timeout: float) -> float:
    return min(timeout / 20, 1)


def _wait_for_a_stall(parent: int, timeout: float) -> bool:
    """Returns False if the parent ends first."""
    tick, idle, silent = tick_for(timeout), 0.0, 0.0
    while idle < timeout or silent < min(timeout, _LONGEST_SILENCE):
        if select.select([0], [], [], tick)[0]:
            news = os.read(0, 4096)
            if not news:
                return False
            idle, silent = 0 if PROGRESS in news else idle + tick * len(news), 0
        elif os.getppid() != parent:
            return False
        elif not _is_suspended(parent):
            idle, silent = idle + tick, silent + tick
    return True


def _is_suspended(process: int) -> bool:
    with open(f"/proc/{process}/stat", "rb") as status:  # noqa: PTH123
        return status.read().rpartition(b")")[2].split()[0] in (b"T", b"t")


def _main(timeout: str, message: str, failure_file: str, failure: str) -> None:
    parent = os.getppid()
    if not _wait_for_a_stall(parent, float(timeout)):
        return
    signal.signal(signal.SIGALRM, lambda *_: os.kill(parent, signal.SIGKILL))
    signal.alarm(_LONGEST_SILENCE)  # The disk that has hung may be the one that takes the message.
    with suppress(OSError):
        os.kill(parent, SHOW_STACKS)
        time.sleep(0.5)
        print(f"\nerror: {message}", file=sys.stderr, flush=True)
    with suppress(OSError), open(failure_file, "w") as file:  # noqa: PTH123
        file.write(failure)
    os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _main(*sys.argv[1:])
