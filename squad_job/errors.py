"""The ways in which the job ends early, each with its exit code."""

import signal


def first_line(error: BaseException) -> str:
    """Of another library's message, which may run to pages."""
    return str(error).strip().split("\n")[0]


class JobError(Exception):
    """A failure whose message is all that the user needs. It is shown without a traceback."""

    exit_code = 1
    # Set once every rank is known to raise this error, so that rank 0 alone reports it.
    on_all_ranks = False


class InputError(JobError):
    """Bad flags or input. The message names the cause and the fix."""

    exit_code = 2


class RunConflict(InputError):
    """The run's name or output folder is taken by a run with other weights, data or settings."""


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


def clipped(text: str, length: int = 60) -> str:
    """As much of a user's text as a message should repeat."""
    return text if len(text) <= length else text[:length] + "…"
