"""Lets ranks come and go, on Horovod's elastic mode.

Any rank may be the one that is left, so each prepares a run alone, as a cluster of one. Meanwhile the ranks make just
one kind of collective, the roll call, so it does not matter how far each has come. Any other is made inside `together`,
after a roll call has found them all there.
"""

import math
import os
import pickle
import select
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

from squad_job.distributed.cluster import Cluster, Member, T, attempt, raise_first
from squad_job.distributed.failures import collective_failure, is_from_nccl, means_a_lost_rank
from squad_job.distributed.world import Survivor, World
from squad_job.errors import HostsChanged, InputError, JobError
from squad_job.runtime import watchdog
from squad_job.runtime.log import speak_as
from squad_job.version import VERSION

_MOST_FAILURES = 5  # in a row, with no rank lost and no update made. Meeting again will not cure the next one either.
_POLL_SECONDS = 0.1


@dataclass
class _Reply:
    """A rank's answer to a roll call. It travels as plain values, so that any release can read `release`."""

    name: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    release: str = field(default_factory=lambda: VERSION)
    is_in_a_run: bool = False
    has_begun_training: bool = False
    reached: int = 0  # the number of this run's calls to `together`
    is_waiting: bool = False  # at the last of those
    decisions: list[bytes] = field(default_factory=list)  # the pickled outcomes of this run's calls to `decide`
    failure: str | None = None  # the error with which the rank is leaving
    failed_collectives: list[str] = field(default_factory=list)  # their causes, since the last update or lost rank


class ElasticWorld(World):
    """The ranks of an elastic job. Each change among them makes a new `Cluster`."""

    def __init__(self, hvd: Any) -> None:
        self._driver = ElasticDriver(hvd)
        self._mine = _Reply(self._driver.slot)
        self._survivor = Survivor()
        self._decisions_used = 0
        self._step_of_last_failure: int | None = None
        self._last_tokens: set[str] = set()  # of the ranks at the last roll call
        self._meet()
        super().__init__(self._whole)

    @property
    def size(self) -> int:
        return self._whole.size

    @property
    def hosts_have_changed(self) -> bool:
        return self._driver.hosts_have_changed

    def arrive(self, claim_device: Callable[[], None]) -> None:
        _, failure = attempt(claim_device)
        is_late = any(reply.is_in_a_run for reply in self._call_roll())
        self.cluster = Cluster() if is_late else self._whole
        raise_first(self.cluster.gather(failure))

    @contextmanager
    def running(self) -> Iterator[None]:
        self._mine, self._decisions_used = _Reply(self._mine.name, self._mine.token, is_in_a_run=True), 0
        self.cluster = Cluster()
        yield
        self.cluster, self._survivor = self._whole, Survivor()

    def decide(self, work: Callable[[], T]) -> T:
        while len(self._mine.decisions) <= self._decisions_used:
            if self._whole.is_rank_zero:
                self._mine.decisions.append(pickle.dumps(attempt(work)))
            self._call_roll()
        result, failure = pickle.loads(self._mine.decisions[self._decisions_used])
        self._decisions_used += 1
        raise_first([failure])
        return cast(T, result)

    def together(self, work: Callable[[Cluster], T], survivor: Survivor | None = None) -> T:
        self._mine.reached += 1
        self._survivor = survivor or Survivor()
        while cluster := self._wait_for_all():
            try:
                self.cluster = cluster  # for a callback that evaluates or saves the model
                return work(cluster)
            except HostsChanged:
                pass
            except Exception as error:
                if not self._note_if_a_loss(error):
                    raise
            finally:
                self.cluster = Cluster()
            self._meet()
        return work(Cluster(has_begun_training=self._mine.has_begun_training))

    def leave(self, failure: str | None) -> bool:
        self._mine.failure, self._mine.is_waiting = failure, False
        return failure not in (self._replies()[0].failure, None)

    def _wait_for_all(self) -> Cluster | None:
        """Returns the cluster once all ranks are at this call to `together`, or None if they are already past it."""
        self._mine.is_waiting = True
        while True:
            roll = self._call_roll()
            is_behind = any(reply.reached > self._mine.reached for reply in roll)
            if is_behind or all(reply.is_waiting and reply.reached == self._mine.reached for reply in roll):
                break
        self._mine.is_waiting = False
        members = [Member(reply.name, reply.token) for reply in roll]
        cluster = replace(self._whole, members=members, has_begun_training=self._mine.has_begun_training)
        return None if is_behind else cluster

    def _call_roll(self) -> list[_Reply]:
        """Exchanges replies with all ranks, meeting again if one is lost, and learns the decisions made so far."""
        self._mine.has_begun_training |= self._survivor.step is not None
        while True:
            try:
                roll = self._replies()
                break
            except Exception as error:
                if not self._note_if_a_loss(error):
                    raise
            self._meet()
        if roll[0].release != VERSION:
            message = f"{self._mine.name} has squad_job {VERSION}, unlike rank 0. Install one release on all hosts."
            self._whole.fail(InputError(message))
        for reply in roll:
            self._mine.decisions += reply.decisions[len(self._mine.decisions) :]
            self._mine.has_begun_training |= reply.has_begun_training
        self._limit_failures(roll)
        return roll

    def _note_if_a_loss(self, error: Exception) -> bool:
        """Returns whether the error may be from a lost rank, so that the others should meet again."""
        cause = collective_failure(error)
        if cause is None or not (means_a_lost_rank(cause) or is_from_nccl(cause)):
            return False
        if self._survivor.step != self._step_of_last_failure:
            self._mine.failed_collectives, self._step_of_last_failure = [], self._survivor.step
        self._mine.failed_collectives.append(cause)
        return True

    def _limit_failures(self, roll: list[_Reply]) -> None:
        """Saves and ends the job if its collectives keep failing although all its ranks are there."""
        before, self._last_tokens = self._last_tokens, {reply.token for reply in roll}
        if not before or before - self._last_tokens:  # A rank that has just come cannot tell who has left.
            self._mine.failed_collectives = []
        elif max(len(reply.failed_collectives) for reply in roll) >= _MOST_FAILURES:
            self._survivor.wait_for_ranks(math.inf)
            causes = [cause for reply in roll for cause in reply.failed_collectives[-1:]]
            first_cause = min(causes, key=means_a_lost_rank)  # The other ranks only saw that one go.
            self._whole.fail(
                JobError(
                    f"The ranks failed to communicate {_MOST_FAILURES} times in a row, although none has left. Horovod "
                    f"says: {first_cause}\nCheck the network, where NCCL_DEBUG=WARN shows more. Then "
                    "run the same command again to resume."
                )
            )

    def _replies(self) -> list[_Reply]:
        """Gathers all ranks' replies. That of another release counts as empty, so nothing starts until it has left."""
        replies, empty = self._whole.gather(asdict(self._mine)), _Reply(name="", token="", release="")
        return [_Reply(**each) if isinstance(each, dict) and each["release"] == VERSION else empty for each in replies]

    def _meet(self) -> None:
        self._whole = self._driver.meet(self._survivor.wait_for_ranks)
        speak_as(self._whole.rank)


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
