"""Ranks that come and go, on Horovod's elastic mode.

Any rank may be the one that is left, so each gets ready for a run on its own, as if it were the only one. Meanwhile the
ranks make just one kind of collective, the roll call, so it does not matter how far each has come. Any other is made
inside `together`, after a roll call has found them all there.
"""

import logging
import math
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, cast

from squad_job.errors import JobError
from squad_job.runtime.cluster.collectives import Cluster, Member, T, attempt, raise_first
from squad_job.runtime.cluster.failures import collective_failure, is_from_nccl, means_a_lost_rank
from squad_job.runtime.cluster.launcher import ElasticLauncher
from squad_job.runtime.log import speak_as
from squad_job.version import VERSION

log = logging.getLogger(__name__)

_MOST_FAILURES = 5  # in a row, with no rank lost and no update made. Meeting again will not cure the next one either.


class HostsChanged(Exception):
    """Raised on all ranks, at the same place inside `together`, to make room for a change that they know of."""


@dataclass
class _Reply:
    """A rank's answer to a roll call. It travels as plain values, so that any release can read `release`."""

    name: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    release: str = field(default_factory=lambda: VERSION)
    is_in_a_run: bool = False
    has_begun_training: bool = False
    reached: int = 0  # of the run's calls to `together`
    is_waiting: bool = False  # at the last of those
    decisions: dict[str, bytes] = field(default_factory=dict)
    failure: str | None = None  # with which it is leaving
    failed_collectives: list[str] = field(default_factory=list)  # their causes, since the last update or lost rank


class ElasticCluster(Cluster):
    is_elastic = True

    def __init__(self, hvd: Any) -> None:
        self._launcher = ElasticLauncher(hvd)
        self._mine, self._members = _Reply(self._launcher.slot), list[Member]()
        self._while_waiting: Callable[[float], None] = lambda seconds: None
        self._last_tokens: set[str] = set()  # of the ranks at the last roll call
        self._meet()
        self._act_as(self._whole)

    @property
    def whole_size(self) -> int:
        return self._whole.size

    @property
    def members(self) -> list[Member]:
        return self._members

    def note_that_training_has_begun(self) -> None:
        self._mine.has_begun_training = True

    @property
    def has_begun_training(self) -> bool:
        return self._mine.has_begun_training

    @property
    def hosts_have_changed(self) -> bool:
        return self._launcher.hosts_have_changed

    def confirm_sum(self) -> None:
        self.confirm_collectives()
        self._mine.failed_collectives = []

    def arrive(self, pin_device: Callable[[], None]) -> None:
        _, failure = attempt(pin_device)
        is_late = any(reply.is_in_a_run for reply in self._call_roll())
        self._act_as(Cluster() if is_late else self._whole)
        raise_first(self.gather(failure))

    @contextmanager
    def running(self) -> Iterator[None]:
        self._mine = _Reply(self._mine.name, self._mine.token, is_in_a_run=True)
        self._act_as(Cluster())
        yield
        self._while_waiting = lambda seconds: None
        self._act_as(self._whole)

    def agreed(self, name: str, decide: Callable[[], T]) -> T:
        while name not in self._mine.decisions:
            if self._whole.is_rank_zero:
                self._mine.decisions[name] = pickle.dumps(attempt(decide))
            self._call_roll()
        result, failure = pickle.loads(self._mine.decisions[name])
        raise_first([failure])
        return cast(T, result)

    def together(self, work: Callable[[], T], while_waiting: Callable[[float], None] = lambda seconds: None) -> T:
        """A rank that finds the others at a later call does this one's work alone."""
        self._mine.reached += 1
        self._while_waiting = while_waiting
        while self._wait_for_all():
            self._act_as(self._whole)
            try:
                result = work()
            except HostsChanged:
                pass
            except Exception as error:
                if not self._note_if_a_loss(error):
                    raise
            else:
                self._act_as(Cluster())
                return result
            self._act_as(Cluster())
            self._meet()
        return work()

    def stop(self, reason: JobError, *, is_leaving: bool) -> NoReturn:
        if all(self.gather(is_leaving)):
            raise reason
        if not is_leaving:
            raise HostsChanged
        raise type(reason)(f"{self._mine.name} was told to stop, and leaves the run to the others.").alone()

    def part(self, failure: str | None) -> bool:
        self._mine.failure, self._mine.is_waiting = failure, False
        return failure not in (self._replies()[0].failure, None)

    def _wait_for_all(self) -> bool:
        self._mine.is_waiting = True
        while True:
            roll = self._call_roll()
            is_behind = any(reply.reached > self._mine.reached for reply in roll)
            if is_behind or all(reply.is_waiting and reply.reached == self._mine.reached for reply in roll):
                self._members = [Member(reply.name, reply.token) for reply in roll]
                self._mine.is_waiting = False
                return not is_behind

    def _call_roll(self) -> list[_Reply]:
        while True:
            try:
                roll = self._replies()
                break
            except Exception as error:
                if not self._note_if_a_loss(error):
                    raise
            self._meet()
        if roll[0].release != VERSION:
            self.refuse(f"{self._mine.name} has squad_job {VERSION}, unlike rank 0. Install one release on all hosts.")
        for reply in roll:
            self._mine.decisions = reply.decisions | self._mine.decisions
            self._mine.has_begun_training |= reply.has_begun_training
        self._limit_failures(roll)
        return roll

    def _note_if_a_loss(self, error: Exception) -> bool:
        """Returns whether the error may be from a lost rank, so that the others should meet again."""
        cause = collective_failure(error)
        if cause is None or not (means_a_lost_rank(cause) or is_from_nccl(cause)):
            return False
        self._mine.failed_collectives.append(cause)
        return True

    def _limit_failures(self, roll: list[_Reply]) -> None:
        """Saves and ends the job if its collectives keep failing although all its ranks are there."""
        before, self._last_tokens = self._last_tokens, {reply.token for reply in roll}
        if not before or before - self._last_tokens:  # A rank that has just come cannot tell who has left.
            self._mine.failed_collectives = []
        elif max(len(reply.failed_collectives) for reply in roll) >= _MOST_FAILURES:
            self._while_waiting(math.inf)
            causes = [cause for reply in roll for cause in reply.failed_collectives[-1:]]
            first_cause = min(causes, key=means_a_lost_rank)  # The other ranks only saw that one go.
            self.fail(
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
        self._whole = self._launcher.meet(self._while_waiting)
        speak_as(self._whole.rank)

    def _act_as(self, cluster: Cluster) -> None:
        """Alone too, a rank shares its host's cores and memory."""
        vars(self).update(vars(cluster), local_rank=self._whole.local_rank, local_size=self._whole.local_size)
