"""Handles SIGTERM and SIGINT, and names the requests that a signal, a file, a clock or a callback may make."""

import enum
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from squad_job.errors import Interrupted, JobError, Terminated


class Request(enum.IntFlag):
    """A request from one rank. The loop shares it, so that all ranks obey it together."""

    TERMINATE = 1
    INTERRUPT = 2
    SAVE = 4
    GIVE_UP = 8  # The loss stays non-finite, or a callback has failed.
    EVALUATE = 16
    FINISH = 32  # Ends training here, and then scores and exports as usual.
    REGROUP = 64  # Hosts were added to an elastic job, or removed.

    @property
    def stop_error(self) -> type[JobError] | None:
        return Terminated if Request.TERMINATE in self else Interrupted if Request.INTERRUPT in self else None


STOP_SIGNALS: dict[int, Request] = {signal.SIGTERM: Request.TERMINATE, signal.SIGINT: Request.INTERRUPT}


def on_stop_signals(handler: Callable[[int, Any], object] | signal.Handlers) -> None:
    """Sets the handler of SIGTERM and SIGINT for the rest of the process."""
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def exit_at_once(number: int, frame: object) -> None:
    """Exits with the signal's code. It is the handler for a process that has nothing to save."""
    os._exit(128 + number)


@contextmanager
def handling_stop_signals(handle: Callable[[Request], None]) -> Iterator[None]:
    """Calls `handle` on SIGTERM or SIGINT, then restores the old handlers. Off the main thread, it does nothing."""
    numbers = list(STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else []

    def ours(number: int, _: object) -> None:
        handle(STOP_SIGNALS[number])

    previous = {number: signal.signal(number, ours) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
