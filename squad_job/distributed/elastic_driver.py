"""Connects a rank to the driver of an elastic horovodrun, which starts and renumbers ranks when hosts change."""

import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from squad_job.distributed.cluster import Cluster
from squad_job.errors import JobError
from squad_job.runtime import watchdog

_POLL_SECONDS = 0.1


class ElasticDriver:
    def __init__(self, hvd: Any) -> None:
        from horovod.common.elastic import notification_manager

        self._hvd, self.hosts_have_changed = hvd, False
        self.slot = f"{os.environ['HOROVOD_HOSTNAME']}[{os.environ['HOROVOD_LOCAL_RANK']}]"
        notification_manager.register_listener(self)
        self._start_listening = notification_manager.init
        threading.Thread(target=_stop_when_stdout_closes, name="launcher", daemon=True).start()

    def on_hosts_updated(self, *_: object) -> None:
        """Notes that hosts were added or removed. Horovod calls it on rank 0."""
        self.hosts_have_changed = True

    def meet(self, while_waiting: Callable[[float], None]) -> Cluster:
        """Blocks until all ranks, and at least --min-np, have called it. A removed host's process ends here."""
        hvd, began = self._hvd, time.monotonic()
        self.hosts_have_changed = False  # Cleared first, as the rendezvous may miss a change that comes during it.
        meeting: Future[None] = Future()
        threading.Thread(target=self._retry_rendezvous, args=[meeting], name="meeting", daemon=True).start()
        with watchdog.waiting_for_ranks():
            while not wait([meeting], _POLL_SECONDS).done:
                while_waiting(time.monotonic() - began)
        meeting.result()
        self._start_listening()  # Only the first call does anything, and it delivers the missed notifications.
        os.environ |= {"HOROVOD_RANK": str(hvd.rank()), "HOROVOD_SIZE": str(hvd.size())}
        return Cluster(hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd)

    def _retry_rendezvous(self, meeting: Future[None]) -> None:
        """Retries the rendezvous, which fails if a rank dies during it or a new one never comes."""
        while True:
            self._hvd.shutdown()
            with suppress(ValueError):
                self._hvd.init()
                return meeting.set_result(None)
            if not _launcher_answers():
                return meeting.set_exception(
                    JobError(
                        "horovodrun has ended, or cannot be reached. It gives up if there are fewer than --min-np "
                        "ranks for --elastic-timeout seconds. Run the same command again to resume."
                    )
                )


def _launcher_answers() -> bool:
    address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    with suppress(OSError), socket.create_connection(address, 10) as connection:
        connection.sendall(b"GET /any/thing HTTP/1.0\r\n\r\n")  # One that has given up still listens.
        return bool(connection.recv(1))
    return False


def _stop_when_stdout_closes() -> None:
    """Stops this rank, which frees the run's lock. horovodrun stops a remote rank only by closing its ssh."""
    stdout = select.poll()
    stdout.register(1, 0)
    stdout.poll()
    os.kill(os.getpid(), signal.SIGTERM)
