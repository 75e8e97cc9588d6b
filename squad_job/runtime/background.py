"""Runs work in the background, so that the training loop need not wait for it."""

from collections.abc import Callable
from concurrent import futures


class Background:
    """Runs tasks in order on one thread. After a failure it runs no more, and `wait` raises that error."""

    def __init__(self, name: str) -> None:
        self._worker = futures.ThreadPoolExecutor(1, name)
        self._last: futures.Future[None] = futures.Future()
        self._last.set_result(None)
        self.has_failed = False

    def start(self, task: Callable[[], object]) -> None:
        previous = self._last

        def in_turn() -> None:
            previous.result()
            try:
                task()
            except BaseException:
                self.has_failed = True
                raise

        self._last = self._worker.submit(in_turn)

    @property
    def is_busy(self) -> bool:
        return not self._last.done()

    def wait(self) -> None:
        self._last.result()

    def close(self) -> None:
        self._worker.shutdown()
