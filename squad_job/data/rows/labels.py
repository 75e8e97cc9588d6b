"""Reads a row's label from all the columns that bear on it: its answers, their offsets and its status."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple

from squad_job.data.rows.answers import AnswerReader, detected_claims, plain_claims
from squad_job.data.rows.cells import as_list, is_blank, objects_in, structure_in, text_of, unprinted
from squad_job.data.rows.labelling_tools import NO_LABEL
from squad_job.data.rows.layout import Cells, Layout, Texts
from squad_job.data.rows.names import USUAL_NAMES, plain
from squad_job.data.rows.offset_columns import Answered, fitting_column, offsets_in
from squad_job.data.rows.offset_names import Edges, edges_in, words_in
from squad_job.data.rows.records import Claim, Malformed, Table
from squad_job.data.rows.statuses import status_columns, status_keys, truth_of
from squad_job.data.rows.tagged_tokens import tagged_spans, tokens_in
from squad_job.errors import clipped

_ROWS_TRIED, _COLUMNS_TRIED = 50, 200  # in the search for columns of offsets
_PLAIN_ANSWER_NAMES = [name for tier in USUAL_NAMES["answer"][:3] for name in tier]


class Label(NamedTuple):
    answers: tuple[Claim, ...] = ()
    aliases: tuple[str, ...] = ()
    is_finished: bool = True


class LabelReader:
    def __init__(self, table: Table, layout: Layout) -> None:
        self._layout = layout
        self.answer = layout.paths["answer"]
        column, others = self.answer[0] if self.answer else "", layout.other_columns
        # Files that were joined may name the answer in more than one way.
        self._synonyms = [
            name
            for name in others
            if plain(name) in _PLAIN_ANSWER_NAMES and not table.columns.answer
            if all(is_blank(row.get(name)) or is_blank(row.get(column)) for row in table.sample)
        ]
        self._own_status = [name for name in others if column and plain(name) == f"{plain(column)}status"][:1]
        self._statuses = [each for each in status_columns(table, column, layout.remarks) if each.name in others]
        # Where each labeller's response is listed, an empty list says that nobody has responded.
        objects = objects_in([row.get(column) for row in table.sample], len(table.sample))
        is_responses = column.endswith(".responses") or (plain(column) == "responses" and bool(objects))
        self._lists_responses = is_responses or any(map(status_keys, objects))
        self._offsets: str | None = None  # a column that was found by its values
        self._edges: Edges | None = None
        if not self.answer:
            self._try_spans(table)
        elif not layout.paths["start"]:
            self._try_offsets(table)
        if self.answer and not table.columns.answer and not re.search("answer|annotation", plain(self.answer[0])):
            layout.remarks.warnings.append(
                f"it has no column named for the answers, so {clipped('.'.join(self.answer))!r} is read as them. If it "
                "holds something else, name the right one with --answer_column, or remove it"
            )

    def _try_spans(self, table: Table) -> None:
        """Takes a pair of columns for the answer's start and end, unless they may place the context in its document."""
        if not (edges := edges_in(tuple(table.names), False)) or not edges.end:
            return
        self._edges, self.answer = edges, (edges.start,)
        if "answer" not in words_in(edges.start):
            spans = [(claim, texts.context.text) for _, texts, claim in self._first_answers(table)]
            if not spans or not all(_is_a_part(claim, context) for claim, context in spans):
                self._edges = self.answer = None

    def _try_offsets(self, table: Table) -> None:
        answers = list(self._first_answers(table))
        if all(claim.start is None for _, _, claim in answers):
            rows = [Answered(cells, texts.context.text, claim.text) for cells, texts, claim in answers]
            self._offsets = fitting_column(self._layout.other_columns[:_COLUMNS_TRIED], rows) or None

    def _first_answers(self, table: Table) -> Iterator[tuple[Cells, Texts, Claim]]:
        def each() -> Iterator[tuple[Cells, Texts, Claim]]:
            for cells in table.sample:
                with suppress(Malformed):  # It is raised when the row is read.
                    texts = self._layout.texts(cells)
                    yield from ((cells, texts, claim) for claim in self.read(cells, texts).answers[:1])

        return islice(each(), _ROWS_TRIED)

    def read(self, cells: Cells, texts: Texts) -> Label:
        context, reader = texts.context, AnswerReader(texts.context)
        claims = tagged_spans(list(context.tokens), texts.tags) if texts.tags else self._claims(cells, reader)
        if reader.finished:
            finished = any(reader.finished) or bool(claims)
        else:
            has_label = bool(claims or truth_of(self._layout.cell("impossible", cells)))
            finished = all(status.allows(cells, has_label=has_label) for status in self._statuses)
            finished = finished and bool(claims or not self._lists_responses)
        if not finished:
            self._layout.remarks.has_unfinished_labels = True
        if context.tokens and not (texts.tags or claims) and tokens_in(self._layout.cell("question", cells)):
            finished = finished and bool(self._layout.cell("answer", cells))  # Its B, I and O labels are missing.
        finished = finished and not cells.get(NO_LABEL)
        if (detected := structure_in(cells.get("detected_answers"))) and isinstance(detected, list | dict):
            return Label(detected_claims(detected, context.text), tuple(claim.text for claim in claims), finished)
        return Label(claims, (), finished)

    def _claims(self, cells: Cells, reader: AnswerReader) -> tuple[Claim, ...]:
        if not (path := self.answer):
            return ()
        if self._edges:
            return tuple(reader.read({name: unprinted(cells.get(str(name))) for name in self._edges[:2]}, path))
        synonym = next(filter(cells.get, self._synonyms), None) if is_blank(cells.get(path[0])) else None
        # Where the row has both columns, the other may be a remark such as "not stated".
        if synonym and (path[0] not in cells or str(cells[synonym]) in reader.context.text):
            path = (synonym,)
        cell = cells.get(path[0])
        for statuses in (structure_in(cells.get(name)) for name in self._own_status):
            if isinstance(statuses, list):
                pairs = zip_longest(as_list(unprinted(cell)), statuses)
                cell = [{"value": value, "status": status} for value, status in pairs]
        if tokens := reader.context.tokens:
            labels = tokens_in(cell) or []
            if len(labels) == len(tokens) and not {*map(text_of, labels)} <= {*tokens}:
                raise Malformed(f"its labels begin {clipped(str(labels[:5]))}. Give B, I or O for each token.")
        starts = offsets_in(cells.get(self._offsets)) if self._offsets else self._layout.cell("start", cells)
        claims = (not path[1:] and plain_claims(cell)) or tuple(reader.read(cell, path, starts))
        if further := self._layout.paths["further answers"]:
            claims += tuple(reader.read(cells.get(further[0]), further))
        return claims


def _is_a_part(span: Claim, context: str) -> bool:
    start, end = span.start or 0, span.end or 0
    return bool(span.unit) or (start < end <= len(context) and end - start < len(context))
