"""The one reader of question files. It tells the format by the content, checks the answers, and says what it mended."""

import enum
import gc
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from squad_job import watchdog
from squad_job.config import Config
from squad_job.data import s3
from squad_job.data.examples import Example, Span
from squad_job.data.formats.content import decoded, decompressed, require_size
from squad_job.data.formats.detection import parse_content
from squad_job.data.formats.records import Columns, Malformed, Parsed, Record
from squad_job.data.formats.rows import listed, parse_rows, plain_values
from squad_job.data.offsets import is_in_place, locate
from squad_job.errors import InputError
from squad_job.places import prefix_of

log = logging.getLogger(__name__)

MAX_CONTEXT_CHARACTERS = 5_000_000
_MOST_DROPPED = 0.2
_RECORDS_SHOWN = 3


class Labels(enum.Enum):
    """What the answers are for."""

    TRAINING = "They must be found in their contexts."
    SCORING = "Only their texts matter."
    WRITING = "A model is to write them as they stand."
    NONE = "They are not read."


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns = field(default_factory=Columns)
    strict: bool = False
    labels: Labels = Labels.TRAINING
    prefix: Path | None = None  # under which `prepare` may have kept copies from S3

    @classmethod
    def of(cls, config: Config, labels: Labels = Labels.TRAINING) -> "ReadOptions":
        columns = Columns(config.question_column, config.context_column, config.answer_column, config.id_column)
        return cls(columns, config.strict, labels, prefix_of(config))


@dataclass
class Reading:
    name: str
    format: str
    unused_columns: tuple[str, ...]
    examples: list[Example] = field(default_factory=list)
    has_ids: bool = False
    # A line for each question: with an offset that was wrong or missing; with no answer in its context; and with
    # some answers there and some not.
    repaired: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    partly_absent: list[str] = field(default_factory=list)
    # Why the examples may differ from those that release 1.0.0 read, for a run that it began. A phrase each.
    changes_since_1_0: list[str] = field(default_factory=list)

    def labelled_examples(self) -> list[Example]:
        if unlabelled := [example for example in self.examples if not example.labelled]:
            columns = f"If one of the columns {listed(self.unused_columns)} holds them, name it with --answer_column. "
            raise InputError(
                f"{self.name} has no answers for {len(unlabelled)} questions, such as {unlabelled[0].id}. "
                f"{columns if self.unused_columns else ''}If they are unanswerable, mark them with is_impossible. To "
                "have a model answer them, use the predict command; to learn from its answers, use --teacher."
            )
        return self.examples


def read_examples(source: Any) -> list[Example]:
    """From a path, an s3:// URL, a list of dicts, a `datasets.Dataset` or a data frame. Offsets are repaired."""
    return read_source(source, ReadOptions()).examples


def read_source(source: Any, options: ReadOptions, name: str = "The examples") -> Reading:
    if isinstance(source, str | PathLike):
        return read_file(source, options)
    rows = source.to_dict("records") if hasattr(source, "iterrows") else source
    rows = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, Mapping) else [rows]
    if rows and all(isinstance(row, Example) for row in rows):
        return Reading(name, "examples", (), rows, has_ids=True)
    with naming_faults(name):
        if odd := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
            raise Malformed(f"an item is a {odd[0]}. Give one dict for each question, with a question and a context.")
        columns = list(dict.fromkeys(str(column) for row in rows for column in row)) or ["question", "context"]
        numbered = ((f"item {number}", plain_values(row)) for number, row in enumerate(rows))
        parsed = parse_rows("rows", columns, numbered, options.columns, options.labels is not Labels.NONE)
        return check_records(name, parsed, options)


@contextmanager
def naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except Malformed as fault:
        raise InputError(f"{name}: {fault}") from None


def read_file(source: str | PathLike, options: ReadOptions) -> Reading:
    """`source` is a path or an s3:// URL."""
    name = str(source)
    collecting = gc.isenabled()
    gc.disable()  # It would search millions of new objects again and again, and they hold no cycle.
    try:
        with naming_faults(name):
            return check_records(name, _parse(name, options), options)
    finally:
        if collecting:
            gc.enable()


def read_one_question(
    question: str, context: str | None, context_file: str | None, encoding: str | None = None
) -> Example:
    """The context is kept exactly as it is given, as the answer's offsets count its characters."""
    with naming_faults(context_file or "The command line"):
        if context is None:
            context = decoded(_content(str(context_file)), str(context_file))
        _require_texts(Record("it", None, question, context, ()))
    return Example("--question", question, context, labelled=False)


def _nearest_copy(name: str, prefix: Path | None) -> str:
    if not (prefix and s3.is_url(name) and s3.copy_of(name, prefix).is_file()):
        return name
    log.info("Reading %s from the copy that prepare made. Run prepare again if the object has changed", name)
    return str(s3.copy_of(name, prefix))


def _content(name: str) -> bytes:
    if s3.is_url(name):
        return decompressed(s3.read_object(name, require_size))
    try:
        path = Path(name).expanduser()
        require_size(path.stat().st_size)
        return decompressed(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None


def _parse(name: str, options: ReadOptions) -> Parsed:
    with_answers = options.labels is not Labels.NONE
    return parse_content(_content(_nearest_copy(name, options.prefix)), name, options.columns, with_answers)


def check_records(name: str, parsed: Parsed, options: ReadOptions) -> Reading:
    reading = Reading(name, parsed.format, parsed.unused_columns)
    records = _distinct(parsed.records)
    if not records:
        raise Malformed("it holds no questions. Check that it is the right file.")
    reading.has_ids = any(record.id for record in records)
    any_answered = any(record.answers and not record.marked_impossible for record in records)
    taken_ids = {record.id for record in records}
    for number, record in enumerate(records, 1):
        question_id = record.id or str(number)
        while not record.id and question_id in taken_ids:
            question_id += "+"
        answers = () if record.marked_impossible else _located_answers(record, reading, options.labels)
        labelled = any_answered or record.marked_impossible
        reading.examples.append(Example(question_id, record.question, record.context, answers, labelled))
        watchdog.progress()
    if options.labels is Labels.TRAINING:
        has_offsets = any(answer.start is not None for record in records for answer in record.answers)
        _report(reading, options.strict, has_offsets=has_offsets)
    return reading


def _distinct(records: Iterable[Record]) -> list[Record]:
    """A record that is repeated whole counts once. Equal contexts become one string in memory."""
    kept: list[Record] = []
    by_id: dict[str, Record] = {}
    contexts: dict[str, str] = {}
    for record in records:
        _require_texts(record)
        if (context := contexts.setdefault(record.context, record.context)) is not record.context:
            record = replace(record, context=context)
        first = by_id.setdefault(record.id, record) if record.id else record
        if first is record:
            kept.append(record)
        elif replace(record, where=first.where) != first:
            places = "" if first.where == record.where else f" ({first.where} and {record.where})"
            raise Malformed(
                f"the id {record.id} is used for two different records{places}. Make the ids unique, and list all of "
                "a question's answers in one record."
            )
    return kept


def _require_texts(record: Record) -> None:
    for part, text in (("question", record.question), ("context", record.context)):
        if not text or text.isspace():
            raise Malformed(f"{record.where} has no {part}. Fill it in, or leave it out.")
        if len(text) > MAX_CONTEXT_CHARACTERS:
            raise Malformed(
                f"{record.where} has a {part} of {len(text):,} characters, past the limit of "
                f"{MAX_CONTEXT_CHARACTERS:,}. Split the document."
            )


def _located_answers(record: Record, reading: Reading, labels: Labels) -> tuple[Span, ...]:
    if labels is Labels.WRITING:
        given = [*record.answers, *(Span(text, None) for text in dict.fromkeys(record.aliases))]
        pairs = ((answer.text.strip(), locate(answer, record.context)) for answer in given)
        return tuple(found if found.text == text else Span(text, None) for text, found in pairs)
    answers = [locate(answer, record.context) for answer in record.answers]
    for claimed, found in zip(record.answers, answers, strict=True):
        if found.start is not None and not is_in_place(claimed, record.context):
            spaces = len(claimed.text) - len(claimed.text.lstrip())
            was = "and had no offset" if claimed.start is None else f"not {claimed.start + spaces}"
            reading.repaired.append(f"{record.where}: {found.text[:60]!r} is at {found.start}, {was}")
            break
    if absent := [answer for answer in answers if answer.start is None]:
        kind = reading.dropped if absent == answers else reading.partly_absent
        kind.append(f"{record.where}: {absent[0].text[:60]!r} is not in the context")
    texts = {answer.text for answer in answers}
    aliases = [locate(Span(text, None), record.context) for text in dict.fromkeys(record.aliases) if text not in texts]
    return (*answers, *aliases)


def _report(reading: Reading, strict: bool, *, has_offsets: bool) -> None:
    findings = {
        "had a wrong or missing offset, now repaired": reading.repaired,
        "have no answer that is in their context, so they are scored but not trained on": reading.dropped,
        "have a further answer that is not in their context, and only counts in scoring": reading.partly_absent,
    }
    # A file with no offsets at all is an ordinary one, so finding them is no cause for a warning.
    if not (reading.dropped or reading.partly_absent or (reading.repaired and (has_offsets or strict))):
        return
    answered = sum(bool(example.answers) for example in reading.examples)
    summary = f"of {answered} answered questions," + "".join(
        "\n    ".join([f"\n  {len(lines)} {finding}, such as:", *lines[:_RECORDS_SHOWN]])
        for finding, lines in findings.items()
        if lines
    )
    if len(reading.dropped) > _MOST_DROPPED * answered:
        raise Malformed(
            f"{summary}\nMore than a fifth would be dropped. Each answer must be a stretch of its context: check "
            "--answer_column and --context_column, or correct the answers. A generative --model has no such need."
        )
    if strict:
        raise Malformed(f"{summary}\n--strict allows none of this. Correct the file, or drop --strict.")
    log.warning("%s: %s", reading.name, summary)
