"""Writes log lines and progress bars to stderr, and keeps TensorFlow's needless notices out of it."""

import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from squad_job.runtime import watchdog

_SECONDS_PER_LINE = 30
_levels_as_rank_zero: list[int] = []


class _Bar(tqdm):
    def update(self, n: Any = 1) -> bool | None:
        watchdog.progress()
        return super().update(n)


def progress_bar(name: str, *, leave: bool = True, **options: Any) -> tqdm:
    """Makes a bar whose updates also feed the watchdog. Without a terminal, it prints a whole line now and then."""
    if sys.stderr.isatty():
        return _Bar(desc=name, leave=leave, mininterval=0.2, dynamic_ncols=True, **options)
    shape = "{desc}: {n_fmt}/{total_fmt} ({percentage:.0f}%), {elapsed} so far, {remaining} to go{postfix}"
    pace: dict[str, Any] = {"mininterval": _SECONDS_PER_LINE, "miniters": 1, "delay": 0 if leave else _SECONDS_PER_LINE}
    return _Bar(desc=name, leave=leave, file=_WholeLines(), bar_format=shape, position=0, **pace, **options)


class _WholeLines:
    def write(self, text: str) -> None:
        if text.strip():
            with suppress(OSError):
                sys.stderr.write(text.strip() + "\n")
                sys.stderr.flush()

    def flush(self) -> None:
        pass


def start_log(rank: int = 0) -> None:
    """Logs to stderr, unless the calling program has set up logging itself. Ranks other than 0 log only errors."""
    logger = logging.getLogger("squad_job")
    if not logger.hasHandlers():
        logger.addHandler(_TqdmHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    speak_as(rank)


def speak_as(rank: int) -> None:
    """Sets the log level for a rank. In an elastic job, one that becomes rank 0 gets its earlier level back."""
    logger = logging.getLogger("squad_job")
    if rank != 0:
        _levels_as_rank_zero.append(logger.level)
        logger.setLevel(logging.ERROR)
    elif _levels_as_rank_zero:
        logger.setLevel(_levels_as_rank_zero[0])
        _levels_as_rank_zero.clear()


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        with suppress(OSError):  # A closed terminal or a full log is no reason to lose a run.
            # In one write, or mpirun may put its prefix before the line's end.
            tqdm.write(f"{level}{self.format(record)}\n", file=sys.stderr, end="")


@contextmanager
def filtered_stderr(only: str = "") -> Iterator[None]:
    """Drops the lines of stderr that match `only` (by default, all), unless the user wants TensorFlow's whole log."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") == "0":
        yield
        return
    sys.stderr.flush()
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as held:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            held.seek(0)
            os.write(2, b"".join(line for line in held if not re.search(only.encode(), line)))
