"""The ranks of a job, and all that passes between them. The only module that imports Horovod."""

import errno
import importlib.metadata
import importlib.util
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from squad_job.errors import InputError, JobError, first_line
from squad_job.runtime import watchdog
from squad_job.runtime.log import filtered_stderr

T = TypeVar("T")

# For horovodrun's Gloo, Open MPI, MPICH and srun. SLURM_NTASKS is also set in a batch script that starts one process.
_LAUNCHERS = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
CYCLE_VARIABLE = "HOROVOD_CYCLE_TIME"
_BUCKET_VALUES = 8 << 20
_PARTING_SECONDS = 300
_HOROVOD_OP = re.compile(r"{{(function_)?node [^}]*Horovod|Horovod has been shut down|gloo/transport|MPI_\w+ failed")
# As Horovod, Gloo and NCCL word it.
_LOST_RANK = re.compile(
    "Horovod has been shut down|Connection (closed|reset) by peer|Connection refused|Broken pipe|Socket closed"
    "|No route to host|remote process exited"
)


def launched_as() -> tuple[int, int]:
    """The rank and the size that the launcher gave this process."""
    for rank, size in _LAUNCHERS:
        if size in os.environ:
            return int(os.environ.get(rank, 0)), int(os.environ[size])
    return 0, 1


def watched(timeout: float) -> AbstractContextManager[None]:
    """Ends this rank if it makes no progress for `timeout` seconds."""
    return watchdog.watching(timeout, *launched_as())


def horovod_install_command() -> str:
    return shlex.join(["bash", str(Path(__file__).parent.with_name("install_horovod.sh")), sys.executable])


def import_horovod() -> Any:
    """Raises `InputError`, with the command that mends it, if Horovod is missing or was built for something else."""
    try:
        with filtered_stderr():
            import horovod.tensorflow as hvd
    except Exception as error:  # A build for another TensorFlow fails with TensorFlow's own errors.
        installed = importlib.util.find_spec("horovod") is not None
        reason = first_line(error)
        problem = f"does not load ({reason}). Build it again" if installed else "is missing. Build it"
        raise InputError(f"Horovod {problem}:\n  {horovod_install_command()}") from None
    return hvd


@dataclass(frozen=True)
class Cluster:
    """Every rank must call the same methods in the same order."""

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
        result, failure = _attempt(work) if here else (None, None)
        _raise_first(self.gather(failure))
        return cast(T, result)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        result, failure = _attempt(work) if self.is_rank_zero else (None, None)
        results, failures = zip(*self.gather((result, failure)), strict=True)
        _raise_first(failures)
        return results[0]

    def refuse(self, message: str) -> NoReturn:
        """For bad input that every rank has found, so that rank 0 alone reports it."""
        error = InputError(message)
        error.on_all_ranks = True
        raise error

    def rank_zero_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, then on each other host's first rank, then on the rest, so a cache fills once."""
        my_turn = 0 if self.is_rank_zero else 1 if self.local_rank == 0 else 2
        return [self.on_every_rank(work, here=turn == my_turn) for turn in range(3)][my_turn]

    def broadcast(self, variables: Sequence[Any]) -> None:
        """Gives the variables rank 0's values."""
        if self.size > 1:
            with watchdog.waiting_for_ranks():
                # One broadcast of everything would hold a second copy of the model and the optimizer.
                for bucket in _buckets(variables):
                    self._broadcast_bucket(bucket)

    def _broadcast_bucket(self, variables: list[Any]) -> None:
        import tensorflow as tf

        def from_rank_zero(flat: Any) -> Any:  # Horovod has no bfloat16, so those bits travel as float16.
            bits = tf.bitcast(flat, tf.float16) if flat.dtype == tf.bfloat16 else flat
            received = self._hvd.broadcast(bits, 0, name="broadcast")
            return received if bits is flat else tf.bitcast(received, flat.dtype)

        for dtype in dict.fromkeys(variable.dtype for variable in variables):
            alike = [variable for variable in variables if variable.dtype == dtype]
            values = _as_one(alike, from_rank_zero, tf)
            for variable, value in zip(alike, values, strict=True):
                variable.assign(value)

    def sum(self, vector: Any, compressed_from: int | None = None) -> Any:
        """Sums a float32 vector over the ranks, inside or outside a `tf.function`. Its tail may travel as fp16.

        Given several tensors of one type, Horovod would fuse whatever happens to be ready, which changes the order of
        the additions from run to run.
        """
        if self.size == 1:
            return vector
        import tensorflow as tf

        allreduce = partial(self._hvd.allreduce, op=self._hvd.Sum, name="sum")
        if compressed_from is None:
            return allreduce(vector)
        tail = allreduce(vector[compressed_from:], compression=self._hvd.Compression.fp16, name="compressed_sum")
        return tf.concat([allreduce(vector[:compressed_from]), tail], 0)

    def has_nccl(self) -> bool:
        return bool(self._hvd and self._hvd.nccl_built())


def _attempt(work: Callable[[], T]) -> tuple[T | None, JobError | None]:
    try:
        return work(), None
    except JobError as error:
        return None, error
    except OSError as error:
        kind = InputError if error.errno in (errno.EACCES, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EROFS) else JobError
        return None, kind(f"{error}. Check that path, and the permissions and free space there.")
    finally:
        watchdog.progress()


def _raise_first(failures: Sequence[JobError | None]) -> None:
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


@cache
def join() -> Cluster:
    """Joins the other ranks, if a launcher started any."""
    _, size = launched_as()
    if size == 1:
        return Cluster()
    try:
        hvd = import_horovod()
    except InputError as error:
        raise InputError(f"Without Horovod, the {size} ranks would each train alone. {error}") from None
    # Gloo's own 30 s is too short for a slow start or a long save. Our watchdog ends a real hang.
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(7 * 24 * 3600)
    # When its own thread fails, or it ends a stall, only its log has the cause. The ops say that it has shut down.
    os.environ.setdefault("HOROVOD_LOG_LEVEL", "error")
    import tensorflow as tf

    if not tf.config.list_physical_devices("GPU"):
        # Horovod polls every millisecond by default, which takes a tenth of each core that a CPU rank computes on.
        os.environ.setdefault(CYCLE_VARIABLE, "10")
    else:  # The device waits for an allreduce, and the host goes on.
        os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")
    hvd.init()
    if hvd.size() != size:
        raise InputError(
            f"The launcher started {size} ranks, but Horovod sees {hvd.size()}. Start the job with horovodrun. "
            "mpirun and srun need a Horovod that was built with Open MPI installed, and srun also needs --mpi=pmix."
        )
    return Cluster(hvd.rank(), size, hvd.local_rank(), hvd.local_size(), hvd)


@contextmanager
def rendezvous(ranks_by_host: list[int]) -> Iterator[int]:
    """Serves the place where ranks find each other, and yields its port."""
    slots = _slots(ranks_by_host)
    from horovod.runner.http.http_server import RendezvousServer

    server = RendezvousServer()
    port = server.start()
    server.init(slots)
    try:
        yield port
    finally:
        server.stop()


def rank_environments(
    ranks_by_host: list[int], host: int, meeting: tuple[str, int], interface: str
) -> list[dict[str, str]]:
    """The variables that horovodrun would give each of one host's ranks."""
    slots = _slots(ranks_by_host)
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars

    common = {name: str(value) for name, value in create_run_env_vars(meeting[0], [interface], meeting[1]).items()}
    if len(ranks_by_host) == 1:
        del common["NCCL_SOCKET_IFNAME"]
    else:
        common["NCCL_HOSTID"] = f"host{host}"  # NCCL tells hosts apart by their names, which on SageMaker may be alike.
    return [common | create_slot_env_vars(slot) for slot in slots if slot.hostname == f"host{host}"]


def _slots(ranks_by_host: list[int]) -> list[Any]:
    try:
        from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    except ImportError:
        raise InputError(f"Several ranks need Horovod. Build it:\n  {horovod_install_command()}") from None
    return get_host_assignments(
        [HostInfo(f"host{n}", ranks) for n, ranks in enumerate(ranks_by_host)], sum(ranks_by_host)
    )


def horovod_build() -> str:
    hvd = import_horovod()
    features = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    return (
        f"{importlib.metadata.version('horovod')} with {', '.join(name for name, built in features.items() if built)}"
    )


def trial_allreduce() -> tuple[int, float]:
    """Goes through Horovod even in one process. Returns the ranks, and the sum of a 1 from each."""
    import tensorflow as tf

    hvd = import_horovod()
    hvd.init()
    return hvd.size(), float(hvd.allreduce(tf.ones([]), op=hvd.Sum))


def has_joined() -> bool:
    return join.cache_info().currsize > 0


def wait_for_all_to_exit() -> None:
    """Waits until every rank is ready to exit. Where they cannot meet, rank 0 gets a head start instead."""
    rank, size = launched_as()
    if size > 1 and not has_joined():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # No GPU is pinned yet, and meeting needs none.
    with watched(_PARTING_SECONDS):
        try:
            join().gather(None)
        except InputError:
            time.sleep(5 if rank else 0)
        except Exception as error:
            if not collective_failure(error):
                raise


def collective_failure(error: BaseException) -> str | None:
    """If `error` is a Horovod op's, the cause that Horovod gives. It has no error types, so the text must tell."""
    text = str(error).strip()
    if launched_as()[1] == 1 or not _HOROVOD_OP.search(text):
        return None
    # In a graph, TensorFlow first shows where the op was defined. It also adds the op's name at both ends.
    cause = re.sub(r"(\[\[)?{{.*?}}(\]\])?|\[Op:.*", "", text.rpartition("\n\n")[2])
    return " ".join(cause.split()) or " ".join(text.split())[-300:]


def means_a_lost_rank(cause: str) -> bool:
    return bool(_LOST_RANK.search(cause))
