"""What a file says, before its ids and offsets are checked."""

from collections.abc import Iterable
from dataclasses import dataclass

from squad_job.data.examples import Span


@dataclass(frozen=True, slots=True)
class Record:
    where: str  # such as "line 7", for messages
    id: str | None
    question: str
    context: str
    answers: tuple[Span, ...]  # A `start` is what the file claims, or None.
    marked_impossible: bool = False
    # Other texts that score as right, which need not be in the context.
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. The others go by their usual names."""

    question: str | None = None
    context: str | None = None
    answer: str | None = None
    id: str | None = None


@dataclass(frozen=True)
class Parsed:
    format: str
    records: Iterable[Record]
    unused_columns: tuple[str, ...] = ()  # Given only if no column holds answers, as one of these may.


class Malformed(Exception):
    """A fault in a file. The reader adds the file's name."""
