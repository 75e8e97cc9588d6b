"""Reads question files. It tells the format by the content, checks the answers, and reports its repairs."""

import enum
import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from squad_job.config.groups import InputSettings
from squad_job.config.paths import prefix_of
from squad_job.data import s3
from squad_job.data.examples import Example
from squad_job.data.formats.base import parse_content
from squad_job.data.reading.content import decompressed, require_size
from squad_job.data.reading.contradictions import without_contradictions
from squad_job.data.reading.placing import Findings, placed_answers, without_markers
from squad_job.data.reading.stated_units import in_characters
from squad_job.data.rows.columns import TABLE_FORMATS, parse_rows, plain_values
from squad_job.data.rows.names import listed
from squad_job.data.rows.records import Columns, Malformed, Parsed, Record
from squad_job.errors import InputError, clipped
from squad_job.runtime import watchdog
from squad_job.runtime.text import decoded

log = logging.getLogger(__name__)

MOST_CHARACTERS = {"context": 5_000_000, "question": 100_000, "id": 1000}


class Labels(enum.Enum):
    """Says what the answers are needed for, which decides how strictly they are checked."""

    TRAINING = "They must be found in their contexts."
    EVERY_SPAN = "They must be found in their contexts, and all of a question's are wanted."
    SCORING = "Only their texts matter."
    SCORING_EVERY_SPAN = "Only their texts matter, and a prediction must give all of a question's."
    GENERATIVE = "A model is to generate them as they stand."
    NONE = "They are not read."


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns = field(default_factory=Columns)
    strict: bool = False
    labels: Labels = Labels.TRAINING
    prefix: Path | None = None  # under which `prepare` may have kept copies from S3
    encoding: str | None = None

    @classmethod
    def of(cls, settings: InputSettings, labels: Labels = Labels.TRAINING) -> "ReadOptions":
        columns = Columns(settings.question_column, settings.context_column, settings.answer_column, settings.id_column)
        return cls(columns, settings.strict, labels, prefix_of(settings), settings.encoding)


@dataclass
class Reading(Findings):
    name: str
    format: str
    unused_columns: tuple[str, ...]
    examples: list[Example] = field(default_factory=list)
    has_ids: bool = False
    unfinished_contexts: set[str] = field(default_factory=set)  # of the rows that their status leaves out

    @property
    def is_a_table(self) -> bool:
        """Tells whether the file is a spreadsheet, whose line ends depend on the program that saved it."""
        return self.format in TABLE_FORMATS

    def labelled_examples(self) -> list[Example]:
        if unlabelled := [example for example in self.examples if not example.labelled]:
            columns = f"If one of the columns {listed(self.unused_columns)} holds them, name it with --answer_column. "
            raise InputError(
                f"{self.name} has no answers for {len(unlabelled)} questions, such as {clipped(unlabelled[0].id)}. "
                f"{columns if self.unused_columns else ''}If they are unanswerable, mark them with is_impossible. To "
                "have a model answer them, use the predict command; to learn from its answers, use --teacher."
            )
        return self.examples


def read_examples(source: Any) -> list[Example]:
    """Reads a path, an s3:// URL, a list of dicts, a `datasets.Dataset` or a data frame. Offsets are repaired."""
    return read_source(source, ReadOptions()).examples


def read_source(source: Any, options: ReadOptions, name: str = "The examples") -> Reading:
    if isinstance(source, str | PathLike):
        return read_file(source, options)
    rows = source.to_dict("records") if hasattr(source, "iterrows") else source
    rows = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, Mapping) else [rows]
    if rows and all(isinstance(row, Example) for row in rows):
        return Reading(name, "examples", (), rows, has_ids=True)
    with errors_with_name(name):
        if odd := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
            raise Malformed(f"an item is a {odd[0]}. Give one dict for each question, with a question and a context.")
        columns = list(dict.fromkeys(str(column) for row in rows for column in row)) or ["question", "context"]
        numbered = ((f"item {number}", plain_values(row)) for number, row in enumerate(rows))
        parsed = parse_rows("rows", columns, numbered, options.columns, options.labels is not Labels.NONE)
        return check_records(name, parsed, options)


@contextmanager
def errors_with_name(name: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise InputError(f"{name}: {error}") from None


def read_file(source: str | PathLike, options: ReadOptions) -> Reading:
    """Reads and checks the questions at a path or an s3:// URL."""
    name = str(source)
    collecting = gc.isenabled()
    gc.disable()  # It would search millions of new objects again and again, and they hold no cycle.
    try:
        with errors_with_name(name):
            return check_records(name, _parse(name, options), options)
    finally:
        if collecting:
            gc.enable()


def read_context(name: str, encoding: str | None = None) -> str:
    """Reads a plain file's text exactly as it is, since an answer's offsets count its characters."""
    with errors_with_name(name):
        return decoded(_content(name, _require_a_contexts_size), name, encoding)


def _require_a_contexts_size(size: int) -> None:
    most = MOST_CHARACTERS["context"]
    if size > 4 * (most + 1):  # No encoding takes more than four bytes for a character, or for a byte-order mark.
        raise Malformed(f"it is too large to be a text of at most {most:,} characters. If it is text, split it.")


def _local_copy_or_name(name: str, prefix: Path | None) -> str:
    if not (prefix and s3.is_url(name) and s3.copy_of(name, prefix).is_file()):
        return name
    log.info("Reading %s from the copy that prepare made. Run prepare again if the object has changed", name)
    return str(s3.copy_of(name, prefix))


def _content(name: str, require_size: Callable[[int], None] = require_size) -> bytes:
    if s3.is_url(name):
        return decompressed(s3.read_object(name, require_size), require_size)
    try:
        path = Path(name).expanduser()
        require_size(path.stat().st_size)
        return decompressed(path.read_bytes(), require_size)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None


def _parse(name: str, options: ReadOptions) -> Parsed:
    with_answers = options.labels is not Labels.NONE
    source = _local_copy_or_name(name, options.prefix)
    return parse_content(_content(source), name, options.columns, with_answers, options.encoding)


def check_records(name: str, parsed: Parsed, options: ReadOptions) -> Reading:
    reading = Reading(name, parsed.format, parsed.unused_columns)
    records = [without_markers(record, reading) for record in _distinct(parsed)]
    if not records:
        raise Malformed("it holds no questions. Check that it is the right file.")
    for warning in parsed.remarks.warnings:
        log.warning("%s: %s", name, warning)
    reading.has_ids = any(record.id for record in records)
    records = _with_ids(records)  # before any is left out, so that every command numbers them alike
    if options.labels is Labels.NONE:
        records = [replace(record, answers=()) for record in records]
    else:
        if parsed.remarks.has_unfinished_labels:
            reading.unfinished_contexts = {record.context for record in records if not record.has_label}
        records = in_characters(_labelled(name, records))
        records = without_contradictions(name, records, strict=options.strict)

    answers = placed_answers(name, records, reading, as_written=options.labels is Labels.GENERATIVE)
    any_answered = any(answers)
    reading.examples = [
        Example(str(record.id), record.question, record.context, own, any_answered or record.marked_impossible)
        for record, own in zip(records, answers, strict=True)
    ]
    if options.labels in (Labels.EVERY_SPAN, Labels.SCORING_EVERY_SPAN):
        _refuse_aliases(name, records, reading.examples)
    if options.labels in (Labels.TRAINING, Labels.EVERY_SPAN):
        has_offsets = any(claim.start is not None for record in records for claim in record.answers)
        reading.report(name, sum(map(bool, answers)), strict=options.strict, has_offsets=has_offsets)
    return reading


def _refuse_aliases(name: str, records: list[Record], examples: list[Example]) -> None:
    for record, example in zip(records, examples, strict=True):
        if record.aliases and len({answer.text for answer in example.answers}) > 1:
            raise InputError(
                f"{name} is in MRQA's layout, which lists versions of one answer, as for {record.where}. "
                "--multi_span would want them all. Drop it, or give only the wanted answers, in another format."
            )


def _with_ids(records: list[Record]) -> list[Record]:
    taken = {record.id for record in records}

    def numbered(record: Record, question_id: str) -> Record:
        while question_id in taken:
            question_id += "+"
        return replace(record, id=question_id)

    return [record if record.id else numbered(record, str(number)) for number, record in enumerate(records, 1)]


def _labelled(name: str, records: list[Record]) -> list[Record]:
    """Drops the rows that nobody has labelled, so that they do not pass for unanswerable."""
    kept = [record for record in records if record.has_label]
    if not kept:
        log.warning("%s: every row is rejected, skipped or not yet labelled, so none has an answer", name)
        return [replace(record, answers=(), marked_impossible=False) for record in records]
    if count := len(records) - len(kept):
        where = next(record.where for record in records if not record.has_label)
        log.info("%s: %d rejected, skipped or unlabelled rows are left out, such as %s", name, count, where)
    return kept


def _distinct(parsed: Parsed) -> list[Record]:
    """Drops exact duplicates, and merges labellers' rows of one question. Equal contexts share one string."""
    kept: list[Record] = []
    numbers: dict[str, int] = {}
    contexts: dict[str, str] = {}
    for record in parsed.records:
        _require_texts(record)
        if (context := contexts.setdefault(record.context, record.context)) is not record.context:
            record = replace(record, context=context)
        number = numbers.setdefault(record.id, len(kept)) if record.id else len(kept)
        watchdog.progress()
        if number == len(kept):
            kept.append(record)
        elif replace(record, where=(first := kept[number]).where) == first:
            continue
        elif parsed.has_row_per_labeller and (record.question, context) == (first.question, first.context):
            labels = [each for each in (first, record) if each.has_label] or [first]
            kept[number] = replace(labels[0], answers=tuple(claim for each in labels for claim in each.answers))
        else:
            places = "" if first.where == record.where else f" ({first.where} and {record.where})"
            raise Malformed(
                f"the id {clipped(str(record.id))} is used for two different records{places}. Make the ids unique, and "
                "list all of a question's answers in one record."
            )
    return kept


def _require_texts(record: Record) -> None:
    for part, text in (("question", record.question), ("context", record.context)):
        if not text or text.isspace():
            raise Malformed(f"{record.where} has no {part}. Fill it in, or leave it out.")
    for part, text in (("question", record.question), ("context", record.context), ("id", record.id or "")):
        if len(text) > MOST_CHARACTERS[part]:
            fix = "Split the document" if part == "context" else f"Shorten it, or check --{part}_column"
            raise Malformed(
                f"{record.where} has {len(text):,} characters in its {part}, past the limit of "
                f"{MOST_CHARACTERS[part]:,}. {fix}."
            )
