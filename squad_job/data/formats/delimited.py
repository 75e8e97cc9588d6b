"""Parses CSV and TSV. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from squad_job.data.formats.base import Format
from squad_job.data.reading.content import MAX_BYTES
from squad_job.data.rows.records import Columns, Malformed, Parsed
from squad_job.data.rows.sheets import HEADER_WITHIN, Line, find_header, parse_lines

_DELIMITERS = ",\t;|"


def parse_delimited(text: str, columns: Columns, with_answers: bool) -> Parsed:
    csv.field_size_limit(MAX_BYTES - 1)
    text = text.rstrip("\x1a")
    # The delimiter is the one that gives a header. Libraries that guess it from the rows are misled by prose.
    heads = {delimiter: _head(text[: 1 << 20], delimiter) for delimiter in _DELIMITERS}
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


def _head(text: str, delimiter: str) -> list[Line]:
    head: list[Line] = []
    with suppress(Malformed):
        head.extend(islice(_lines(text, delimiter=delimiter), HEADER_WITHIN))
    return head


FORMAT = Format(parse_delimited, takes_other_text=True)
