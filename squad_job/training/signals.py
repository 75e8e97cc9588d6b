"""What a rank can ask of the whole job, and how a request to stop reaches it."""

import enum
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from squad_job.errors import Interrupted, JobError, Terminated


class Request(enum.IntFlag):
    """One rank's request travels in the step's allreduce, so all ranks obey it at the same step."""

    TERMINATE = 1
    INTERRUPT = 2
    SAVE = 4
    GIVE_UP = 8  # from the step itself: the loss stays non-finite

    @property
    def stop_error(self) -> type[JobError] | None:
        return Terminated if Request.TERMINATE in self else Interrupted if Request.INTERRUPT in self else None


class StopSignals:
    """Turns SIGTERM and Ctrl-C into a request, so that the run can save first."""

    def __init__(self) -> None:
        self.received = Request(0)

    def catching(self) -> AbstractContextManager[None]:
        return handling_stop_signals(self._note)

    def _note(self, request: Request) -> None:
        # The first signal decides: horovodrun follows a Ctrl-C with a SIGTERM of its own.
        self.received = self.received or request


@contextmanager
def handling_stop_signals(handle: Callable[[Request], None]) -> Iterator[None]:
    """Only the main thread can have handlers. The caller's own come back afterwards."""
    requests: dict[int, Request] = {signal.SIGTERM: Request.TERMINATE, signal.SIGINT: Request.INTERRUPT}
    numbers = list(requests) if threading.current_thread() is threading.main_thread() else []

    def ours(number: int, _: object) -> None:
        handle(requests[number])

    previous = {number: signal.signal(number, ours) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ignore_stop_signals() -> None:
    """For a process whose work is done, and which must not be taken for one that was stopped."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
