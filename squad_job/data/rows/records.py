"""Defines what a parser returns, before ids and offsets are checked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from squad_job.data.documents.document import Document

Cells = Mapping[str, Any]  # by column
Row = tuple[str, Cells]  # where it is, and its cells
KeyPath = tuple[str, ...]  # a column, and then the keys that lead to a value inside its cells
StatedUnit = Literal["tokens", "bytes"] | None


class Claim(NamedTuple):
    """Holds an answer as the file gives it, with offsets in the file's unit. Only one with no text has an `end`."""

    text: str
    start: int | None = None
    end: int | None = None
    unit: StatedUnit = None  # what the offsets count, if their keys' names say so, as `start_token` does


@dataclass(frozen=True, slots=True)
class Record:
    where: str  # such as "line 7", for messages
    id: str | None
    question: str
    context: str
    answers: tuple[Claim, ...]
    marked_impossible: bool = False
    # Other texts that score as right, which need not be in the context.
    aliases: tuple[str, ...] = ()
    has_label: bool = True  # False where a labelling tool says that the row was skipped or turned down
    tokens: Sequence[str] = ()  # of a context that was given as a list of them, if an answer's offsets count them
    group: str = field(default="", compare=False)
    is_model_labelled: bool = False
    document: Document | None = field(default=None, compare=False)  # whose text `context` is


@dataclass(frozen=True)
class Columns:
    """Holds the columns that the user has named. The others go by their usual names."""

    question: str | None = None
    context: str | None = None
    answer: str | None = None
    id: str | None = None
    group: str | None = None  # It may be any other column too.
    needs_context: bool = True  # Otherwise the questions are put to a collection, and the file need have no contexts.

    @property
    def by_role(self) -> dict[str, str]:
        """The named columns that have one role each."""
        return {role: name for role in ("question", "context", "answer", "id") if (name := getattr(self, role))}


@dataclass(frozen=True)
class Table:
    names: Sequence[str]
    rows: Iterable[Row]
    columns: Columns
    has_row_per_labeller: bool = False
    sample: Sequence[Cells] = ()  # the first rows' cells, which show how the table is laid out
    opened: KeyPath = ()  # the nested lists and objects that were opened to give one row for each question

    def sample_of(self, column: str) -> list[Any]:
        return [cells.get(column) for cells in self.sample]


@dataclass
class Parsed:
    format: str
    records: Iterable[Record] = ()  # read as they are iterated
    unused_columns: tuple[str, ...] = ()  # Given only if no column holds answers, as one of these may.
    has_row_per_labeller: bool = False
    warnings: list[str] = field(default_factory=list)
    has_unfinished_labels: bool = False  # Set when a row is read whose status is pending, skipped or rejected.
    has_contexts: bool = True  # Otherwise each question stands in for its own context.
    may_name_documents: bool = False  # The column of contexts may hold paths.
    is_our_sheet: bool = False  # The job wrote it, for a person to correct.


class Malformed(Exception):
    """Reports an error in a file's content. The reader adds the file's name."""
