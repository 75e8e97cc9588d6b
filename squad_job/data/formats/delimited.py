"""Parses CSV and TSV, and finds the header in their lines or in a sheet's. Every cell stays text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from squad_job.data.formats.base import MAX_BYTES, Format
from squad_job.data.rows.columns import parse_rows
from squad_job.data.rows.names import header_likeness
from squad_job.data.rows.records import Columns, Malformed, Parsed, Row
from squad_job.data.sheets import MODEL_ANSWER, from_cell

Line = tuple[str, list[str]]  # where it is, and its cells
_HEADER_WITHIN = 50  # rows; a title or notes may come first
_DELIMITERS = ",\t;|"


def parse_delimited(text: str, columns: Columns, with_answers: bool) -> Parsed:
    csv.field_size_limit(MAX_BYTES - 1)
    text = text.rstrip("\x1a")
    # The delimiter is the one that gives a header. Libraries that guess it from the rows are misled by prose.
    heads = {delimiter: _first_rows(text[: 1 << 20], delimiter) for delimiter in _DELIMITERS}
    delimiter = max(heads, key=lambda delimiter: find_header(heads[delimiter], columns)[0])
    _, header = find_header(heads[delimiter], columns)
    names = heads[delimiter][header][1] if heads[delimiter] else []
    options = {"delimiter": delimiter, "skipinitialspace": len(names) > 1 and all(n[:1] == " " for n in names[1:])}
    try:
        lines = list(_lines(text, strict=True, **options))
    except Malformed:
        # Many TSV files quote nothing, so a cell may begin with a quotation mark of its own.
        lines = list(_lines(text, quoting=csv.QUOTE_NONE, **options))
        if delimiter != "\t" or any(len(cells) != len(names) for _, cells in lines[header:] if any(cells)):
            raise
    if lines and not text.endswith(("\n", "\r")) and any(lines[-1][1]) and len(lines[-1][1]) < len(names):
        raise Malformed(f"{lines[-1][0]} ends before its last cell. If the file was cut short, copy it again.")
    return parse_lines("tsv" if delimiter == "\t" else "csv", lines, columns, with_answers)


def _lines(text: str, **options: Any) -> Iterator[Line]:
    reader = csv.reader((line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)), **options)
    first = 1
    try:
        for cells in reader:
            yield f"line {first}", cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise Malformed(
            f'line {first} cannot be split into cells ({error}). Close its quotation marks, and write "" for one '
            "inside a quoted cell. If the file was cut short, copy it again."
        ) from None


def _first_rows(text: str, delimiter: str) -> list[Line]:
    head: list[Line] = []
    with suppress(Malformed):
        head.extend(islice(_lines(text, delimiter=delimiter), _HEADER_WITHIN))
    return head


def find_header(lines: Sequence[Line], columns: Columns) -> tuple[tuple[bool, int, int], int]:
    """Returns the likeliest header's score and row number. With no known names, it is the row of most short cells."""

    def likeness(cells: list[str]) -> tuple[bool, int, int]:  # names a question and a context, known names, short cells
        filled = [cell for cell in cells if cell.strip()]
        return *header_likeness(cells, columns), len(filled) if all(len(cell) < 40 for cell in filled) else 0

    scores = [likeness(cells) for _, cells in lines[:_HEADER_WITHIN]] or [(False, 0, 0)]
    number = next((n for n, score in enumerate(scores) if score[0]), scores.index(max(scores)))
    return scores[number], number


def parse_lines(format_name: str, lines: Sequence[Line], columns: Columns, with_answers: bool) -> Parsed:
    if not any(cell.strip() for _, cells in lines for cell in cells):
        return Parsed(format_name)
    _, header = find_header(lines, columns)
    names = [name.strip(" \t\xa0\ufeff") for name in lines[header][1]]
    return parse_rows(format_name, names, _rows(lines[header + 1 :], names, format_name), columns, with_answers)


def _rows(lines: Iterable[Line], names: list[str], format_name: str) -> Iterator[Row]:
    for where, cells in lines:
        if format_name != "xlsx" and any(cell.strip() for cell in cells[len(names) :]):
            raise Malformed(
                f"{where} has {len(cells)} cells, but the header has {len(names)}. Put quotation marks around any cell "
                "that holds the separator."
            )
        if [cell.strip(" \t\xa0\ufeff") for cell in cells] != names:  # Joined files repeat the header.
            yield where, dict(zip(names, map(from_cell, cells) if MODEL_ANSWER in names else cells, strict=False))


FORMAT = Format(parse_delimited)
