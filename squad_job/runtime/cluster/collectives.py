"""All that passes between the ranks of a job."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar, cast

from squad_job.errors import InputError, JobError
from squad_job.runtime import watchdog
from squad_job.runtime.cluster.library import allreduce

T = TypeVar("T")

_BUCKET_VALUES = 8 << 20


class Member(NamedTuple):
    name: str  # as horovodrun has it: the host and the slot
    token: str  # A host that comes back has its old name.


@dataclass(eq=False)
class Cluster:
    """Every rank must call the same methods in the same order.

    The methods from `arrive` on do little here. They mark the places at which an `ElasticCluster` may change.
    """

    is_elastic: ClassVar[bool] = False

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    _hvd: Any = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        import tensorflow as tf

        # On the CPU, so that it also works where the ranks have failed to get a GPU each.
        with watchdog.waiting_for_ranks(), tf.device("/CPU:0"):
            return self._hvd.allgather_object(value, name="gather")

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether it is set on any rank. It is cheaper than `gather`, and leaves the device alone."""
        if self.size == 1:
            return list(flags)
        import tensorflow as tf

        with watchdog.waiting_for_ranks(), tf.device("/CPU:0"):
            counts = self._hvd.allreduce(tf.constant(list(map(int, flags))), op=self._hvd.Sum, name=f"any{len(flags)}")
            return (counts.numpy() > 0).tolist()

    def on_every_rank(self, work: Callable[[], T], *, here: bool = True) -> T:
        """Runs `work`, which must use no collective. If it ends in a `JobError` on any rank, all ranks raise that."""
        result, failure = attempt(work) if here else (None, None)
        raise_first(self.gather(failure))
        return cast(T, result)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        result, failure = attempt(work) if self.is_rank_zero else (None, None)
        results, failures = zip(*self.gather((result, failure)), strict=True)
        raise_first(failures)
        return results[0]

    def refuse(self, message: str) -> NoReturn:
        """For bad input that every rank has found, so that rank 0 alone reports it."""
        self.fail(InputError(message))

    def fail(self, error: JobError) -> NoReturn:
        """On every rank alike."""
        error.on_all_ranks = True
        raise error

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, then on each other host's first rank, then on the rest, so a cache fills once."""
        my_turn = 0 if self.is_rank_zero else 1 if self.local_rank == 0 else 2
        return [self.on_every_rank(work, here=turn == my_turn) for turn in range(3)][my_turn]

    def broadcast(self, variables: Sequence[Any], source: int = 0) -> None:
        """Gives the variables the values that they have on one rank."""
        if self.size > 1:
            with watchdog.waiting_for_ranks():
                # One broadcast of everything would hold a second copy of the model and the optimizer.
                for bucket in _buckets(variables):
                    self._broadcast_bucket(bucket, source)

    def _broadcast_bucket(self, variables: list[Any], source: int) -> None:
        import tensorflow as tf

        def from_the_source(flat: Any) -> Any:  # Horovod has no bfloat16, so those bits travel as float16.
            bits = tf.bitcast(flat, tf.float16) if flat.dtype == tf.bfloat16 else flat
            received = self._hvd.broadcast(bits, source, name="broadcast")
            received[:1].numpy()  # It waits for the device.
            self.confirm_collectives()
            return received if bits is flat else tf.bitcast(received, flat.dtype)

        for dtype in dict.fromkeys(variable.dtype for variable in variables):
            alike = [variable for variable in variables if variable.dtype == dtype]
            values = _as_one(alike, from_the_source, tf)
            for variable, value in zip(alike, values, strict=True):
                variable.assign(value)

    def sum(self, vector: Any, compressed_from: int | None = None) -> Any:
        """Sums a float32 vector over the ranks, inside or outside a `tf.function`.

        With `compressed_from`, all but so many of its values travel as fp16.
        """
        if self.size == 1:
            return vector
        if compressed_from is None:
            return allreduce(self._hvd, vector, "sum")
        import tensorflow as tf

        tail = allreduce(self._hvd, tf.cast(vector[compressed_from:], tf.float16), "sum")
        return tf.concat([allreduce(self._hvd, vector[:compressed_from], "exact_sum"), tf.cast(tail, tf.float32)], 0)

    def start_sum(self, vector: Any, number: int) -> Any:
        """Sums a vector while the device goes on with other work. The result must not be read before the next `sum`.

        Call it in a `tf.function`, where an op has the name that our Horovod patch looks for. Call it for one vector at
        a time, since Horovod would fuse whatever happened to be ready, which changes the order of the additions.
        """
        return allreduce(self._hvd, vector, f"sum{number}_unawaited") if self.size > 1 else vector

    def confirm_collectives(self) -> None:
        """Raises unless the collectives that have ended on this rank's device were whole.

        When a rank is lost, Horovod aborts NCCL, whose kernels then end with no error and a partial result. No
        collective on the CPU can succeed after that.
        """
        self.any([False])

    def has_nccl(self) -> bool:
        return bool(self._hvd and self._hvd.nccl_built())

    def arrive(self, pin_device: Callable[[], None]) -> None:
        """A rank's first collective, which cannot come before its device is chosen."""
        self.on_every_rank(pin_device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the whole of a run."""
        yield

    def agreed(self, name: str, decide: Callable[[], T]) -> T:
        """As `on_rank_zero`, for what is decided once in a run, and then holds for any rank that joins it."""
        return self.on_rank_zero(decide)

    def together(self, work: Callable[[], T], while_waiting: Callable[[float], None] = lambda seconds: None) -> T:
        """Runs `work` on all ranks, and again after each change among them. It must then go on where it left off."""
        return work()

    def confirm_sum(self) -> None:
        """Comes between a `sum` and its update. A fixed job ends with a lost rank, so it checks only before a save."""

    @property
    def whole_size(self) -> int:
        """The job's ranks, also while this one acts alone."""
        return self.size

    @property
    def members(self) -> list[Member]:
        """The processes of an elastic job."""
        return []

    def note_that_training_has_begun(self) -> None:
        pass

    @property
    def has_begun_training(self) -> bool:
        """Of an elastic job. A new rank knows it even if the ranks that trained have all gone since."""
        return False

    @property
    def hosts_have_changed(self) -> bool:
        """On rank 0: whether an elastic launcher has more or fewer for us."""
        return False

    def stop(self, reason: JobError, *, is_leaving: bool) -> NoReturn:
        """On every rank, once any is leaving."""
        raise reason

    def part(self, failure: str | None) -> bool:
        """Waits until every rank is ready to exit. Returns whether this one has a failure that rank 0 has not."""
        self.gather(None)
        return False


def attempt(work: Callable[[], T]) -> tuple[T | None, JobError | None]:
    try:
        return work(), None
    except JobError as error:
        return None, error
    except OSError as error:
        kind = InputError if error.errno in (errno.EACCES, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EROFS) else JobError
        return None, kind(f"{error}. Check that path, and the permissions and free space there.")
    finally:
        watchdog.progress()


def raise_first(failures: Sequence[JobError | None]) -> None:
    for rank, failure in enumerate(failures):
        if failure:
            shared = type(failure)(f"On rank {rank}: {failure}") if rank else failure
            shared.on_all_ranks = True
            raise shared


def _buckets(tensors: Sequence[Any]) -> list[list[Any]]:
    buckets: list[list[Any]] = []
    room = 0
    for tensor in tensors:
        if tensor.shape.num_elements() > room:
            buckets.append([])
            room = _BUCKET_VALUES
        buckets[-1].append(tensor)
        room -= tensor.shape.num_elements()
    return buckets


def _as_one(tensors: list[Any], collective: Callable[[Any], Any], tf: Any) -> list[Any]:
    flat = collective(tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0))
    pieces = tf.split(flat, [tensor.shape.num_elements() for tensor in tensors])
    return [tf.reshape(piece, tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
