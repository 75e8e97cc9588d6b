"""Describes a job's ranks over its whole life. In an elastic job, that spans several clusters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from squad_job.distributed.cluster import Cluster, T, attempt, raise_first


class Survivor:
    """What a rank keeps while an elastic job's ranks change. This base class has no training state."""

    @property
    def step(self) -> int | None:
        """The step of this rank's training state, or None if it has none."""
        return None

    def wait_for_ranks(self, seconds: float) -> None:
        """Runs over and over on this rank alone, while it has been waiting so long for the others."""


class World:
    """The ranks of a job in which they never change. `ElasticWorld` gives the same calls their other meaning."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster  # the one that may make collectives now

    @property
    def size(self) -> int:
        return self.cluster.size

    @property
    def hosts_have_changed(self) -> bool:
        """Tells rank 0 whether hosts have been added or removed."""
        return False

    def arrive(self, claim_device: Callable[[], None]) -> None:
        """Claims this rank's device, and fails on all ranks if any cannot. No GPU can be claimed after a collective."""
        _, failure = attempt(claim_device)
        # A rank that failed earlier is waiting in `leave`'s gather. This must be a gather too, or both would hang.
        raise_first(self.cluster.gather(failure))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Encloses a run. Meanwhile, `cluster` is the one that prepares it."""
        yield

    def decide(self, work: Callable[[], T]) -> T:
        """Runs `work` once, on rank 0. Every rank gets its result, even one that joins the run later."""
        return self.cluster.on_rank_zero(work)

    def together(self, work: Callable[[Cluster], T], survivor: Survivor | None = None) -> T:
        """Runs `work` on all ranks, and again on each new cluster. It must then go on from where it left off."""
        return work(self.cluster)

    def leave(self, failure: str | None) -> bool:
        """Waits until every rank is ready to exit. Returns whether this one has a failure that rank 0 has not."""
        self.cluster.gather(None)
        return False
