"""Provides the collectives: all that passes between the ranks of a job."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

from squad_job.errors import JobError, explaining_os_errors
from squad_job.runtime import watchdog
from squad_job.runtime.horovod_library import allreduce

T = TypeVar("T")

_BUCKET_VALUES = 8 << 20


class Member(NamedTuple):
    """Identifies one process of an elastic job."""

    name: str  # horovodrun's name for it: the host and the slot
    token: str  # Random, because a host that comes back has its old name.


@dataclass(frozen=True, eq=False)
class Cluster:
    """A fixed group of ranks, which must all call the same methods in the same order. The default is one rank alone."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    _hvd: Any = None
    members: Sequence[Member] = ()  # by rank, in an elastic job
    has_begun_training: bool = False  # An earlier cluster of this elastic job has trained, so its state must be taken.

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def is_elastic(self) -> bool:
        """Whether a rank may leave without ending the job."""
        return bool(self.members)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        watchdog.progress()
        if self.size == 1:
            return [value]
        import tensorflow as tf

        # On the CPU, so that it also works where the ranks have failed to get a GPU each.
        with watchdog.waiting_for_ranks(), tf.device("/CPU:0"):
            return self._hvd.allgather_object(value, name="gather")

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Tells for each flag whether any rank has set it. It is cheaper than `gather`, and leaves the device alone."""
        watchdog.progress()
        if self.size == 1:
            return list(flags)
        import tensorflow as tf

        with watchdog.waiting_for_ranks(), tf.device("/CPU:0"):
            counts = self._hvd.allreduce(tf.constant(list(map(int, flags))), op=self._hvd.Sum, name=f"any{len(flags)}")
            return (counts.numpy() > 0).tolist()

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Encloses work with no collective in it. If that raises a `JobError` on any rank, all ranks raise it."""
        failure = None
        try:
            with explaining_os_errors():
                yield
        except JobError as error:
            failure = error
        if self.any([failure is not None])[0]:
            raise_first(self.gather(failure))

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        result, failure = attempt(work) if self.is_rank_zero else (None, None)
        results, failures = zip(*self.gather((result, failure)), strict=True)
        raise_first(failures)
        return results[0]

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, then on each other host's first rank, then on the rest, so a cache fills once."""
        my_turn = 0 if self.is_rank_zero else 1 if self.local_rank == 0 else 2
        for turn in range(3):
            with self.sharing_errors():
                if turn == my_turn:
                    result = work()
        return result

    def fail(self, error: JobError) -> NoReturn:
        """Raises an error that every rank has found, so that rank 0 alone reports it."""
        error.on_all_ranks = True
        raise error

    def broadcast(self, variables: Sequence[Any], source: int = 0) -> None:
        """Gives the variables the values that they have on one rank."""
        if self.size > 1:
            with watchdog.waiting_for_ranks():
                # One broadcast of everything would hold a second copy of the model and the optimizer.
                for bucket in _buckets(variables):
                    self._broadcast_bucket(bucket, source)

    def _broadcast_bucket(self, variables: list[Any], source: int) -> None:
        import tensorflow as tf

        for dtype in dict.fromkeys(variable.dtype for variable in variables):
            alike = [variable for variable in variables if variable.dtype == dtype]
            flat = tf.concat([tf.reshape(variable, [-1]) for variable in alike], 0)
            if dtype == tf.bfloat16:  # Horovod has no bfloat16, so those bits travel as float16.
                flat = tf.bitcast(flat, tf.float16)
            flat = self._hvd.broadcast(flat, source, name="broadcast")
            flat[:1].numpy()  # Waits for the device.
            self.confirm_collectives()
            if dtype == tf.bfloat16:
                flat = tf.bitcast(flat, dtype)
            pieces = tf.split(flat, [variable.shape.num_elements() for variable in alike])
            for variable, piece in zip(alike, pieces, strict=True):
                variable.assign(tf.reshape(piece, variable.shape))

    def sum(self, vector: Any, name: str = "sum") -> Any:
        """Sums a vector over the ranks, inside or outside a `tf.function`."""
        return allreduce(self._hvd, vector, name) if self.size > 1 else vector

    def start_sum(self, vector: Any, number: int) -> Any:
        """Sums a vector while the device goes on with other work. The result must not be read before the next `sum`.

        Call it in a `tf.function`, where an op has the name that our Horovod patch looks for. Call it for one vector at
        a time, since Horovod would fuse whatever happened to be ready, which changes the order of the additions.
        """
        return self.sum(vector, f"sum{number}_unawaited")

    def confirm_collectives(self) -> None:
        """Raises unless the collectives that have ended on this rank's device were whole.

        When a rank is lost, Horovod aborts NCCL, whose kernels then end with no error and a partial result. No
        collective on the CPU can succeed after that.
        """
        self.any([False])

    def has_nccl(self) -> bool:
        return bool(self._hvd and self._hvd.nccl_built())


def attempt(work: Callable[[], T]) -> tuple[T | None, JobError | None]:
    """Runs `work`, and returns its result or the `JobError` that it raised."""
    try:
        with explaining_os_errors():
            return work(), None
    except JobError as error:
        return None, error


def raise_first(failures: Sequence[JobError | None]) -> None:
    """Raises the error of the lowest rank that has one. Every rank calls it with the same list."""
    for rank, failure in enumerate(failures):
        if failure:
            shared = type(failure)(f"On rank {rank}: {failure}") if rank else failure
            shared.on_all_ranks = True
            raise shared


def _buckets(tensors: Sequence[Any]) -> list[list[Any]]:
    """Groups consecutive tensors, up to `_BUCKET_VALUES` values in a group unless one tensor has more."""
    buckets: list[list[Any]] = []
    room = 0
    for tensor in tensors:
        if tensor.shape.num_elements() > room:
            buckets.append([])
            room = _BUCKET_VALUES
        buckets[-1].append(tensor)
        room -= tensor.shape.num_elements()
    return buckets
