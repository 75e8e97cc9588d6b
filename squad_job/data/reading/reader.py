"""Reads question files. It tells the format by the content, checks the answers, and reports its repairs."""

import enum
import gc
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from squad_job.config.groups import InputSettings
from squad_job.config.paths import cache_dir_of, prefix_of
from squad_job.data import s3
from squad_job.data.documents.reading import DocumentReader
from squad_job.data.examples import Example
from squad_job.data.formats.base import parse_content
from squad_job.data.reading.content import MOST_CHARACTERS, errors_with_name, read_bytes
from squad_job.data.reading.linked_documents import with_documents
from squad_job.data.reading.markers import without_contradictions, without_markers
from squad_job.data.reading.placing import Findings, placed_answers
from squad_job.data.rows.columns import TABLE_FORMATS, parse_rows
from squad_job.data.rows.names import listed
from squad_job.data.rows.offset_units import from_stated_units
from squad_job.data.rows.records import Columns, Malformed, Parsed, Record, Row
from squad_job.errors import InputError, clipped, count_of
from squad_job.runtime import watchdog

log = logging.getLogger(__name__)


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
    cache_dir: Path | None = None  # for the text of the documents that a file names

    @classmethod
    def of(cls, settings: InputSettings, labels: Labels = Labels.TRAINING) -> "ReadOptions":
        columns = Columns(settings.question_column, settings.context_column, settings.answer_column, settings.id_column)
        return cls(columns, settings.strict, labels, prefix_of(settings), settings.encoding, cache_dir_of(settings))

    @classmethod
    def uncached(cls, settings: InputSettings, labels: Labels) -> "ReadOptions":
        """Leaves no document's text on the disk, for the commands that take no --cache_dir."""
        return replace(cls.of(settings, labels), cache_dir=None)

    def with_group(self, column: str | None) -> "ReadOptions":
        return replace(self, columns=replace(self.columns, group=column))

    def needing_contexts(self, are_needed: bool) -> "ReadOptions":
        return replace(self, columns=replace(self.columns, needs_context=are_needed))


@dataclass
class Reading(Findings):
    name: str
    format: str
    unused_columns: tuple[str, ...]
    examples: list[Example] = field(default_factory=list)
    has_ids: bool = False
    markers: set[str] = field(default_factory=set)  # with which the file says "no answer"
    unfinished_contexts: set[str] = field(default_factory=set)  # of the rows that their status leaves out

    @property
    def is_a_table(self) -> bool:
        """Tells whether the file is a spreadsheet, whose line ends depend on the program that saved it."""
        return self.format in TABLE_FORMATS

    def labelled_examples(self) -> list[Example]:
        if unlabelled := [example for example in self.examples if not example.labelled]:
            columns = f"If one of the columns {listed(self.unused_columns)} holds them, name it with --answer_column. "
            raise InputError(
                f"{self.name} has no answers for {count_of(len(unlabelled), 'question')}, such as "
                f"{clipped(unlabelled[0].id)}. {columns if self.unused_columns else ''}If they are unanswerable, mark "
                "them with is_impossible. To have a model answer them, use the predict command; to learn from its "
                "answers, use --teacher."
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
    if odd := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
        raise InputError(
            f"{name}: an item is a {odd[0]}. Give one dict for each question, with a question and a context."
        )
    columns = list(dict.fromkeys(str(column) for row in rows for column in row)) or ["question", "context"]
    return read_rows(name, columns, ((f"item {number}", row) for number, row in enumerate(rows)), options)


def read_rows(name: str, columns: list[str], rows: Iterable[Row], options: ReadOptions) -> Reading:
    """Reads and checks rows of Python's or numpy's values."""
    rows = ((where, _without_numpy(cells)) for where, cells in rows)
    with errors_with_name(name):
        parsed = parse_rows("rows", columns, rows, options.columns, options.labels is not Labels.NONE)
        return _check_records(name, parsed, options, ".")


def _without_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _without_numpy(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_without_numpy(item) for item in value] if isinstance(value, list | tuple) else value


def read_file(source: str | PathLike, options: ReadOptions) -> Reading:
    """Reads and checks the questions at a path or an s3:// URL."""
    name = location = str(source)
    if options.prefix and s3.is_url(name) and (copy := s3.copy_of(name, options.prefix)).is_file():
        log.info("Reading %s from the copy that prepare made. Run prepare again if the object has changed", name)
        location = str(copy)
    with_answers = options.labels is not Labels.NONE
    collecting = gc.isenabled()
    gc.disable()  # It would search millions of new objects again and again, and they hold no cycle.
    try:
        with errors_with_name(name):
            parsed = parse_content(read_bytes(location), name, options.columns, with_answers, options.encoding)
            folder = name.rpartition("/")[0] if s3.is_url(name) else str(Path(name).expanduser().parent)
            return _check_records(name, parsed, options, folder)
    finally:
        if collecting:
            gc.enable()


def _check_records(name: str, parsed: Parsed, options: ReadOptions, folder: str) -> Reading:
    """Turns a file's records into examples. The paths of documents are relative to `folder`."""
    reading = Reading(name, parsed.format, parsed.unused_columns)
    if parsed.may_name_documents:
        reader = DocumentReader(None, options.cache_dir)  # --encoding is the sheet's, which another program saved.
        parsed.records = with_documents(list(parsed.records), folder, reader)
    records = [without_markers(record, reading.markers) for record in _distinct(parsed)]
    if not records:
        raise Malformed("it holds no questions. Check that it is the right file.")
    for warning in parsed.warnings:
        log.warning("%s: %s", name, warning)
    reading.has_ids = any(record.id for record in records)
    records = _with_ids(records)  # before any is left out, so that every command numbers them alike
    if options.labels is not Labels.NONE:
        if parsed.has_unfinished_labels:
            reading.unfinished_contexts = {record.context for record in records if not record.has_label}
        records = from_stated_units(_labelled(name, records))
        records = without_contradictions(name, records, strict=options.strict)

    as_written = options.labels is Labels.GENERATIVE
    answers = placed_answers(name, records, reading, as_written=as_written, is_corrected=parsed.is_our_sheet)
    any_answered = any(answers)
    reading.examples = [
        Example(
            *(str(each.id), each.question, each.context, own),
            labelled=any_answered or each.marked_impossible,
            group=each.group,
            is_model_labelled=each.is_model_labelled,
            document=each.document,
        )
        for each, own in zip(records, answers, strict=True)
    ]
    if options.labels in (Labels.EVERY_SPAN, Labels.SCORING_EVERY_SPAN):
        _refuse_aliases(name, records, reading.examples)
    if options.labels in (Labels.TRAINING, Labels.EVERY_SPAN) and parsed.has_contexts:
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
    """Gives each record that has no id its number, with a "+" if that is another's id."""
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
    """Drops repeats of a record with an id, and merges labellers' rows. Equal contexts share one string."""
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
