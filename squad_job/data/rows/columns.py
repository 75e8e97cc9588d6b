"""Reads a table's rows as records, whatever format they came from.

`Layout` decides which column has which role, and reads a row's question and context. `LabelReader` reads its label from
all the columns that bear on that: its answers, their offsets and its status.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from squad_job.config.declaration import BOOLEAN_WORDS
from squad_job.data.examples import BY_MODEL, GROUP
from squad_job.data.rows.answers import (
    AnswerReader,
    detected_claims,
    names_an_end,
    names_an_offset,
    offset_keys,
    plain_claims,
    words_in,
)
from squad_job.data.rows.cells import as_list, is_blank, objects_in, offset_of, structure_in, text_of, unprinted
from squad_job.data.rows.names import USUAL_NAMES, all_columns, find_column, listed, plain
from squad_job.data.rows.nesting import NO_LABEL, one_row_per_question
from squad_job.data.rows.offset_units import PLAIN_UNITS, fits
from squad_job.data.rows.records import Cells, Claim, Columns, KeyPath, Malformed, Parsed, Record, Row, Table
from squad_job.data.rows.statuses import status_columns, status_keys, truth_of
from squad_job.data.rows.texts import Context, context_of, tag_lists_in, tagged_spans, tokens_in
from squad_job.data.sheets import MODEL_ANSWER
from squad_job.errors import clipped

TABLE_FORMATS = ("csv", "tsv", "xlsx")
_ROWS_TRIED, _COLUMNS_TRIED = 50, 200  # in the search for columns of offsets
_LEAST_EVIDENCE = 3  # different offsets that fit, for a column whose name says nothing of offsets
_LABELLER_NAMES = ("labelledby", "labeledby")
_PLAIN_ANSWER_NAMES = [name for tier in USUAL_NAMES["answer"][:3] for name in tier]


def parse_rows(
    format_name: str, names: Sequence[str], rows: Iterable[Row], columns: Columns, with_answers: bool
) -> Parsed:
    table = one_row_per_question(Table(names, rows, columns))
    parsed = Parsed(format_name, has_row_per_labeller=table.has_row_per_labeller)
    if table.opened and not table.sample:
        return parsed
    layout = Layout(table, prints_lists=format_name in TABLE_FORMATS)
    context = layout.paths["context"]
    parsed.has_contexts, parsed.is_our_sheet = bool(context), MODEL_ANSWER in table.names
    parsed.may_name_documents = bool(context and (columns.context or plain(context[-1]) == "document"))
    labels = LabelReader(table, layout, parsed) if with_answers else None
    if labels and not labels.answer:
        used = {*table.names} - {*layout.other_columns}
        parsed.unused_columns = tuple(name for name in all_columns(table) if name.strip() and name not in used)
    parsed.records = _records(table, layout, labels)
    return parsed


def _records(table: Table, layout: "Layout", labels: "LabelReader | None") -> Iterator[Record]:
    for where, cells in table.rows:
        if not table.opened and all(name == NO_LABEL or is_blank(value) for name, value in cells.items()):
            continue
        try:
            question_id = text_of(layout.cell("id", cells)).strip() or None
            if table.opened and question_id:
                where = f"id {clipped(question_id)}"
            question, context = layout.texts(cells)
            answers, aliases, has_label = labels.read(cells, context) if labels else ((), (), True)
            group = layout.group(cells)
            marked = layout.is_marked_impossible(cells) or bool(labels and context.tags and not answers)
        except Malformed as error:
            raise Malformed(f"{where}: {error}") from None
        tokens = context.tokens if context.tokens and any(claim.unit for claim in answers) else ()
        label = answers, marked, aliases, has_label
        yield Record(where, question_id, question, context.text, *label, tokens, group, layout.is_model_labelled(cells))


class Layout:
    def __init__(self, table: Table, *, prints_lists: bool) -> None:
        """Finds the columns. With `prints_lists`, the format has no lists, so a cell can only hold a printed one."""
        is_squads = "qas" in table.opened and not table.columns.id
        if is_squads and "qid" in table.names:
            # MRQA's scorer goes by `qid`, and some of its files keep the source's `id` beside it.
            table = replace(table, columns=replace(table.columns, id="qid"))
        self.paths = {role: _column_for(role, table) for role in USUAL_NAMES}
        if is_squads and self.paths["id"] not in (("id",), ("qid",)):
            self.paths["id"] = None  # Any other id may count only within its paragraph.
        used = {path[0] for path in self.paths.values() if path}
        self.other_columns = [name for name in table.names if name not in used]
        self._is_group_named = bool(table.columns.group)
        documents = [(name,) for name in self.other_columns if plain(name) == GROUP]
        self.paths["group"] = _column_for("group", table) if self._is_group_named else next(iter(documents), None)
        self._labeller = next((name for name in self.other_columns if plain(name) in _LABELLER_NAMES), None)
        self._prints_lists = prints_lists
        self._cached: tuple[Any, Context] = (None, Context(""))  # the last context's cell, and its parsed form

    def cell(self, role: str, cells: Cells) -> Any:
        if not (path := self.paths[role]):
            return None
        return _value_at(structure_in(cells.get(path[0])), path[1:]) if path[1:] else cells.get(path[0])

    def group(self, cells: Cells) -> str:
        """Reads the row's group. A `document` that no flag has named may be an object, which then names no group."""
        cell = self.cell("group", cells)
        is_usable = self._is_group_named or isinstance(cell, str | int)
        return text_of(cell).strip() if is_usable else ""

    def is_model_labelled(self, cells: Cells) -> bool:
        cell = cells.get(self._labeller) if self._labeller else None
        return isinstance(cell, str) and plain(unicodedata.normalize("NFKC", cell[:40])) == BY_MODEL

    def is_marked_impossible(self, cells: Cells) -> bool:
        word = text_of(self.cell("impossible", cells)).strip().lower().removesuffix(".0")
        if word and word not in BOOLEAN_WORDS:
            raise Malformed(f"is_impossible is {word[:40]!r}. Give true or false.")
        is_unanswerable = self.paths["answerable"] and truth_of(self.cell("answerable", cells)) is False
        return bool(BOOLEAN_WORDS.get(word) or is_unanswerable)

    def texts(self, cells: Cells) -> tuple[str, Context]:
        """Reads the row's question and context."""
        question, context = self.cell("question", cells), self.cell("context", cells)
        if not self.paths["context"]:
            return context_of(question).text, Context(context_of(question).text)
        if type(question) is str and type(context) is str and not context.startswith(("[", "{")):
            return question, Context(context)
        if (tokens := tokens_in(context)) and (tagged := self._as_tokens(question, tokens, cells)):
            return tagged
        # JSON with objects may be the very text that is asked about.
        if self._prints_lists and type(context) is str and not context.lstrip("[ \r\n").startswith(('{"', "{\n", "{ ")):
            with suppress(Malformed):
                parsed = context_of(structure_in(context))
                if parsed.text != context and not self._answer_quotes_raw_cell(cells, context, parsed):
                    return context_of(question).text, parsed
        if context is not self._cached[0]:
            self._cached = context, context_of(context)
        return context_of(question).text, self._cached[1]

    def _answer_quotes_raw_cell(self, cells: Cells, printed: str, parsed: Context) -> bool:
        """Tells whether the answer quotes the cell's raw text, so that a context like "['a']" must not be parsed."""
        answer, start = self.cell("answer", cells), str(self.cell("start", cells))
        if not (isinstance(answer, str) and answer and answer in printed):
            return False
        return answer not in parsed.text or (start.isdecimal() and printed.startswith(answer, int(start)))

    def _as_tokens(self, question: Any, items: list[Any], cells: Cells) -> tuple[str, Context] | None:
        """Reads a context's list as tokens if there are tags for them, or if the question is a list too."""
        tag_lists = tag_lists_in([self.cell("answer", cells)]) or tag_lists_in(map(cells.get, self.other_columns))
        if len(tag_lists) > 1:
            raise Malformed("two columns hold B, I and O labels. Name one with --answer_column.")
        if not ((words := tokens_in(question)) or tag_lists):
            return None
        tokens = tuple(map(text_of, items))
        context = Context(" ".join(tokens), tokens, tags=next(iter(tag_lists), None))
        return " ".join(map(text_of, words or [question])), context


def _column_for(role: str, table: Table) -> KeyPath | None:
    path, given = find_column(role, table), getattr(table.columns, role, None)
    if not path and (given or role == "question" or (role == "context" and table.columns.needs_context)):
        raise Malformed(
            f"there is no {repr(given) if given else role} column. The columns found are: "
            f"{listed(all_columns(table)) or 'none'}. Name the right one with --{role}_column."
        )
    return path


def _value_at(value: Any, keys: KeyPath) -> Any:
    """Follows the keys, through any lists on the way."""
    if not keys:
        return value
    if isinstance(value, list):
        return [_value_at(item, keys) for item in value]
    return _value_at(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else None


class LabelReader:
    def __init__(self, table: Table, layout: Layout, parsed: Parsed) -> None:
        """Finds the columns that bear on the label. Warnings and unfinished labels are noted in `parsed`."""
        self._layout, self._parsed = layout, parsed
        self.answer = layout.paths["answer"]
        column, others = self.answer[0] if self.answer else "", layout.other_columns
        # Files that were joined may name the answer in more than one way.
        self._synonyms = [
            name
            for name in others
            if plain(name) in _PLAIN_ANSWER_NAMES and not table.columns.answer
            if all(is_blank(row.get(name)) or is_blank(row.get(column)) for row in table.sample)
        ]
        self._own_status = next((name for name in others if column and plain(name) == f"{plain(column)}status"), None)
        self._statuses = [each for each in status_columns(table, column, parsed.warnings) if each.name in others]
        # Where each labeller's response is listed, an empty list says that nobody has responded.
        objects = objects_in(table.sample_of(column), len(table.sample))
        is_responses = column.endswith(".responses") or (plain(column) == "responses" and bool(objects))
        self._lists_responses = is_responses or any(map(status_keys, objects))
        self._start_column: str | None = None  # if it was found by its values
        self._span_columns: tuple[str, ...] = ()  # a start and an end, if no column holds the answer's text
        if not self.answer:
            self._find_span_columns(table)
        elif not layout.paths["start"]:
            self._find_start_column(table)
        if self.answer and not table.columns.answer and not re.search("answer|annotation", plain(self.answer[0])):
            parsed.warnings.append(
                f"it has no column named for the answers, so {clipped('.'.join(self.answer))!r} is read as them. If it "
                "holds something else, name the right one with --answer_column, or remove it"
            )

    def _find_span_columns(self, table: Table) -> None:
        """Uses start and end columns as the answer's span, unless they seem to locate the context in a document."""
        if not (keys := offset_keys(tuple(table.names), False)) or not keys.end:
            return
        self._span_columns, self.answer = (keys.start, keys.end), (keys.start,)
        if "answer" not in words_in(keys.start):
            spans = self._first_answers(table)
            if not spans or not all(_is_proper_part_of(claim, context) for _, context, claim in spans):
                self._span_columns, self.answer = (), None

    def _find_start_column(self, table: Table) -> None:
        """Picks as the column of start offsets the one that locates the most sampled answers, if that is over half."""
        answers = self._first_answers(table)
        if all(claim.start is None for _, _, claim in answers):
            names = [name for name in self._layout.other_columns[:_COLUMNS_TRIED] if not names_an_end(name)]
            best = max(names, key=lambda name: _count_matches(name, answers), default=None)
            if best and 2 * _count_matches(best, answers) > len(answers):
                self._start_column = best

    def _first_answers(self, table: Table) -> list[tuple[Cells, str, Claim]]:
        """Returns the cells, the context and the first answer of each of the first rows that have one."""
        found: list[tuple[Cells, str, Claim]] = []
        for cells in table.sample:
            with suppress(Malformed):  # It is raised when the row is read.
                _, context = self._layout.texts(cells)
                claims, _, _ = self.read(cells, context)
                found += [(cells, context.text, claim) for claim in claims[:1]]
            if len(found) == _ROWS_TRIED:
                break
        return found

    def read(self, cells: Cells, context: Context) -> tuple[tuple[Claim, ...], tuple[str, ...], bool]:
        """Returns the row's answers, the other texts that score as right, and whether its label is finished."""
        reader = AnswerReader(context)
        claims = tagged_spans(context.tokens, context.tags) if context.tags else self._claims(cells, reader)
        if reader.finished:
            finished = any(reader.finished) or bool(claims)
        else:
            has_label = bool(claims or truth_of(self._layout.cell("impossible", cells)))
            finished = all(status.allows(cells, has_label=has_label) for status in self._statuses)
            finished = finished and bool(claims or not self._lists_responses)
        if not finished:
            self._parsed.has_unfinished_labels = True
        if context.tokens and not (context.tags or claims) and tokens_in(self._layout.cell("question", cells)):
            finished = finished and bool(self._layout.cell("answer", cells))  # Its B, I and O labels are missing.
        finished = finished and not cells.get(NO_LABEL)
        if (detected := structure_in(cells.get("detected_answers"))) and isinstance(detected, list | dict):
            return detected_claims(detected, context.text), tuple(claim.text for claim in claims), finished
        return claims, (), finished

    def _claims(self, cells: Cells, reader: AnswerReader) -> tuple[Claim, ...]:
        """Reads a row's answers as the file gives them, from its answer column, a synonym, or its span columns."""
        if not (path := self.answer):
            return ()
        if self._span_columns:
            return tuple(reader.read({name: unprinted(cells.get(name)) for name in self._span_columns}, path))
        synonym = next(filter(cells.get, self._synonyms), None) if is_blank(cells.get(path[0])) else None
        # Where the row has both columns, the other may be a remark such as "not stated".
        if synonym and (path[0] not in cells or str(cells[synonym]) in reader.context.text):
            path = (synonym,)
        cell = cells.get(path[0])
        if self._own_status and isinstance(statuses := structure_in(cells.get(self._own_status)), list):
            pairs = zip_longest(as_list(unprinted(cell)), statuses)
            cell = [{"value": value, "status": status} for value, status in pairs]
        if tokens := reader.context.tokens:
            labels = tokens_in(cell) or []
            if len(labels) == len(tokens) and not {*map(text_of, labels)} <= {*tokens}:
                raise Malformed(f"its labels begin {clipped(str(labels[:5]))}. Give B, I or O for each token.")
        starts = _offsets_in(cells.get(self._start_column)) if self._start_column else self._layout.cell("start", cells)
        claims = (not path[1:] and plain_claims(cell)) or tuple(reader.read(cell, path, starts))
        if further := self._layout.paths["further answers"]:
            claims += tuple(reader.read(cells.get(further[0]), further))
        return claims


def _is_proper_part_of(span: Claim, context: str) -> bool:
    start, end = span.start or 0, span.end or 0
    return bool(span.unit) or (start < end <= len(context) and end - start < len(context))


def _count_matches(column: str, answers: list[tuple[Cells, str, Claim]]) -> int:
    """Counts the answers found at this column's offsets. If it is named like an offset, other units are tried too."""
    claims = []
    for cells, context, answer in answers:
        if (start := next(iter(_offsets_in(cells.get(column))), None)) is not None:
            claims.append((Claim(answer.text, start), context))
    if not names_an_offset(column):
        starts = [claim.start for claim, context in claims if fits(claim, context)]
        return len(starts) if len(set(starts)) >= _LEAST_EVIDENCE else 0
    counts = [sum(fits(unit.in_characters([c], context)[0], context) for c, context in claims) for unit in PLAIN_UNITS]
    from_one = sum(fits(Claim(claim.text, (claim.start or 0) - 1), context) for claim, context in claims)
    return max(*counts, from_one)


def _offsets_in(cell: Any) -> list[int | None]:
    """Reads a cell's offsets. One that holds something else has none, so its answer is found by its text."""
    try:
        return [offset_of(item[0] if isinstance(item, list) and item else item) for item in as_list(unprinted(cell))]
    except Malformed:
        return []
