"""The ways in which the job ends early, each with its exit code."""

import errno
import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FAILURE_FILE_VARIABLE = "SQUAD_JOB_FAILURE_FILE"


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, as another library's may run to pages."""
    return str(error).strip().split("\n")[0]


class JobError(Exception):
    """A failure whose message is all that the user needs. It is shown without a traceback."""

    exit_code = 1
    # Set once every rank is known to raise this error, so that rank 0 alone reports it.
    on_all_ranks = False

    def alone(self) -> "JobError":
        """Marks this error as raised on this rank only, and returns it."""
        self.on_all_ranks = False
        return self


class InputError(JobError):
    """Bad flags or input. The message names the cause and the fix."""

    exit_code = 2


class RunConflict(InputError):
    """The run's name or output folder is taken by a run with other weights, data or settings."""


class GotWorse(JobError):
    """`compare --fail_if_worse` has found B worse than A. The comparison is printed all the same."""

    on_all_ranks = True
    exit_code = 3

    def __init__(self, message: str, comparison: dict[str, Any]) -> None:
        super().__init__(message)
        self.comparison = comparison


class NotFinite(JobError):
    """The model gives infinities or NaNs."""

    on_all_ranks = True


class Terminated(JobError):
    """SIGTERM or the stop file ended the run."""

    on_all_ranks = True
    exit_code = 128 + signal.SIGTERM


class Interrupted(JobError):
    """Ctrl-C ended the run."""

    on_all_ranks = True
    exit_code = 128 + signal.SIGINT


class HostsChanged(Exception):
    """Leaves the training loop on all ranks of an elastic job at once, so that they can form a new cluster."""


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turns an `OSError` into a `JobError` that gives the likely fix."""
    try:
        yield
    except OSError as error:
        kind = InputError if error.errno in (errno.EACCES, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EROFS) else JobError
        raise kind(f"{error}. Check that path, and the permissions and free space there.") from None


def clipped(text: str, length: int = 60) -> str:
    """Truncates a user's text, for quoting in a message."""
    return text if len(text) <= length else text[:length] + "…"


def count_of(number: int, noun: str) -> str:
    """Returns a number with its noun, as in "1 question" or "1,200 questions"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Failure:
    """Why a process failed. A launcher or a search asks for it by naming a file in `FAILURE_FILE_VARIABLE`."""

    message: str
    follows_another: bool = False  # The process only stopped because another rank had.

    def report(self) -> None:
        if path := os.environ.get(FAILURE_FILE_VARIABLE):
            with suppress(OSError):
                Path(path).write_text(self.to_json())

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Failure | None":
        try:
            return cls(**json.loads(path.read_text()))
        except (OSError, ValueError):  # It succeeded, or was killed before it could say why.
            return None
