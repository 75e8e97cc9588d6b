"""Reads a table's rows as records, whatever format they came from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from squad_job.config.declaration import BOOLEAN_WORDS
from squad_job.data.rows.cells import is_blank, text_of
from squad_job.data.rows.labelling_tools import NO_LABEL, as_plain_rows
from squad_job.data.rows.labels import Label, LabelReader
from squad_job.data.rows.layout import Cells, Layout
from squad_job.data.rows.names import all_columns
from squad_job.data.rows.nesting import one_row_per_question
from squad_job.data.rows.records import Columns, Malformed, Parsed, Record, Row, Table
from squad_job.data.rows.statuses import truth_of
from squad_job.errors import clipped

TABLE_FORMATS = ("csv", "tsv", "xlsx")


def parse_rows(
    format_name: str, names: Sequence[str], rows: Iterable[Row], columns: Columns, with_answers: bool
) -> Parsed:
    table = one_row_per_question(as_plain_rows(Table(names, rows, columns)))
    if table.opened and not table.sample:
        return Parsed(format_name, [])
    layout = Layout(table, prints_lists=format_name in TABLE_FORMATS)
    labels = LabelReader(table, layout) if with_answers else None

    def records() -> Iterator[Record]:
        for where, cells in table.rows:
            if not table.opened and all(name == NO_LABEL or is_blank(value) for name, value in cells.items()):
                continue
            try:
                question_id = text_of(layout.cell("id", cells)).strip() or None
                if table.opened and question_id:
                    where = f"id {clipped(question_id)}"
                yield _record(where, question_id, cells, layout, labels)
            except Malformed as error:
                raise Malformed(f"{where}: {error}") from None

    used = {*table.names} - {*layout.other_columns}
    unused = (
        [name for name in all_columns(table) if name.strip() and name not in used]
        if labels and not labels.answer
        else []
    )
    return Parsed(format_name, records(), tuple(unused), table.has_row_per_labeller, remarks=layout.remarks)


def _record(where: str, question_id: str | None, cells: Cells, layout: Layout, labels: LabelReader | None) -> Record:
    question, context, tags = texts = layout.texts(cells)
    answers, aliases, is_finished = labels.read(cells, texts) if labels else Label()
    marked = _is_marked(layout.cell("impossible", cells)) or bool(labels and tags and not answers)
    if layout.paths["answerable"] and truth_of(layout.cell("answerable", cells)) is False:
        marked = True
    tokens = context.tokens if context.tokens and any(claim.unit for claim in answers) else ()
    return Record(where, question_id, question, context.text, answers, marked, aliases, is_finished, tokens)


def _is_marked(value: Any) -> bool:
    word = text_of(value).strip().lower().removesuffix(".0")
    if word and word not in BOOLEAN_WORDS:
        raise Malformed(f"is_impossible is {word[:40]!r}. Give true or false.")
    return BOOLEAN_WORDS.get(word, False)


def plain_values(value: Any) -> Any:
    """Turns numpy's arrays and numbers into Python's own, at any depth."""
    if isinstance(value, Mapping):
        return {str(key): plain_values(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain_values(item) for item in value] if isinstance(value, list | tuple) else value
