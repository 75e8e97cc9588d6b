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
    """Returns True once the parent has hung and its watchdog thread is stuck too, or False if the parent ends first.

    That thread writes one byte to our stdin at each tick: PROGRESS if the job advanced, else NO_PROGRESS. While bytes
    still come, it can end a stalled job itself, with a better message, so this also waits for them to stop.
    """
    tick, since_progress, since_byte = tick_for(timeout), 0.0, 0.0  # in seconds
    while since_progress < timeout or since_byte < min(timeout, _LONGEST_SILENCE):
        if select.select([0], [], [], tick)[0]:
            heartbeats = os.read(0, 4096)
            if not heartbeats:  # The parent has closed the pipe.
                return False
            since_progress, since_byte = 0 if PROGRESS in heartbeats else since_progress + tick * len(heartbeats), 0
        elif os.getppid() != parent:
            return False
        elif not _is_suspended(parent):
            since_progress, since_byte = since_progress + tick, since_byte + tick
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
