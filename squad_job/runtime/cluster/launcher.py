"""What a rank has to do with an elastic horovodrun, which starts and numbers the ranks anew at each change."""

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

from squad_job.errors import JobError
from squad_job.runtime import watchdog
from squad_job.runtime.cluster.collectives import Cluster

_LOOK_SECONDS = 0.1


class ElasticLauncher:
    def __init__(self, hvd: Any) -> None:
        from horovod.common.elastic import notification_manager

        self._hvd, self.hosts_have_changed = hvd, False
        self.slot = f"{os.environ['HOROVOD_HOSTNAME']}[{os.environ['HOROVOD_LOCAL_RANK']}]"
        notification_manager.register_listener(self)
        self._start_listening = notification_manager.init
        threading.Thread(target=_leave_once_cut_off, name="launcher", daemon=True).start()

    def on_hosts_updated(self, *_: object) -> None:
        """Horovod calls this on rank 0."""
        self.hosts_have_changed = True

    def meet(self, while_waiting: Callable[[float], None]) -> Cluster:
        """Returns once all ranks have called it, and there are --min-np of them. A removed host's process ends here."""
        hvd, began = self._hvd, time.monotonic()
        self.hosts_have_changed = False  # Now, as news that comes during the meeting may be too late for it.
        meeting: Future[None] = Future()
        threading.Thread(target=self._keep_trying, args=[meeting], name="meeting", daemon=True).start()
        with watchdog.waiting_for_ranks():
            while not wait([meeting], _LOOK_SECONDS).done:
                while_waiting(time.monotonic() - began)
        meeting.result()
        self._start_listening()  # Only the first call does anything, and it brings the news that was missed.
        os.environ |= {"HOROVOD_RANK": str(hvd.rank()), "HOROVOD_SIZE": str(hvd.size())}
        return Cluster(hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd)

    def _keep_trying(self, meeting: Future[None]) -> None:
        """A meeting fails if a rank dies during it, or a new one never comes."""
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


def _leave_once_cut_off() -> None:
    """horovodrun stops a rank on another host only by ending its ssh. Left running, that rank would hold the run."""
    stdout = select.poll()
    stdout.register(1, 0)
    stdout.poll()
    os.kill(os.getpid(), signal.SIGTERM)
