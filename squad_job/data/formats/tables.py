"""CSV, TSV, xlsx and Parquet. Every cell stays the text that it is."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from squad_job.data.formats.content import MAX_BYTES, require_size
from squad_job.data.formats.records import Columns, Malformed, Parsed, Row
from squad_job.data.formats.rows import header_likeness, parse_rows
from squad_job.errors import clipped
from squad_job.extras import import_extra

Line = tuple[str, list[str]]  # where it is, and its cells
_HEADER_WITHIN = 50  # rows; a title or notes may come first
MAX_SHEET_COLUMNS = 1000
_DELIMITERS = ",\t;|"


def parse_delimited(text: str, columns: Columns, with_answers: bool) -> Parsed:
    csv.field_size_limit(MAX_BYTES - 1)
    text = text.rstrip("\x1a")
    heads = {delimiter: _head(text[: 1 << 20], delimiter) for delimiter in _DELIMITERS}
    delimiter = max(heads, key=lambda delimiter: _find_header(heads[delimiter], columns)[0])
    _, header = _find_header(heads[delimiter], columns)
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
    return _parse_lines("tsv" if delimiter == "\t" else "csv", lines, columns, with_answers)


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
        head.extend(islice(_lines(text, delimiter=delimiter), _HEADER_WITHIN))
    return head


def _find_header(lines: Sequence[Line], columns: Columns) -> tuple[tuple[bool, int, int], int]:
    """How much the likeliest row looks like a header, and its number. Failing all else, it has the most short cells."""

    def likeness(cells: list[str]) -> tuple[bool, int, int]:
        filled = [cell for cell in cells if cell.strip()]
        return *header_likeness(cells, columns), len(filled) if all(len(cell) < 40 for cell in filled) else 0

    scores = [likeness(cells) for _, cells in lines[:_HEADER_WITHIN]] or [(False, 0, 0)]
    number = next((n for n, score in enumerate(scores) if score[0]), scores.index(max(scores)))
    return scores[number], number


def _parse_lines(format_name: str, lines: Sequence[Line], columns: Columns, with_answers: bool) -> Parsed:
    if not any(cell.strip() for _, cells in lines for cell in cells):
        return Parsed(format_name, [])
    _, header = _find_header(lines, columns)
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
            yield where, dict(zip(names, cells, strict=False))


def parse_xlsx(content: bytes, columns: Columns, with_answers: bool) -> Parsed:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            require_size(sum(member.file_size for member in archive.infolist()))
            is_workbook = any(name.startswith("xl/") for name in archive.namelist())
    except zipfile.BadZipFile:
        raise Malformed("it is a damaged xlsx or zip file. If it was cut short, copy it again.") from None
    if not is_workbook:
        raise Malformed("it is a zip archive, but not an xlsx workbook. Unzip it, or save it as xlsx or CSV.")
    openpyxl = import_extra("openpyxl", "xlsx", "Reading an xlsx file")
    try:
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheets = {sheet.title: list(_sheet_lines(sheet)) for sheet in workbook.worksheets}
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise Malformed(
            f"its workbook cannot be read ({clipped(str(error), 200)}). Save it again as xlsx or CSV."
        ) from None
    likeness = {title: _find_header(lines, columns)[0] for title, lines in sheets.items()}
    if len(tables := [title for title in sheets if likeness[title][0]]) > 1:
        raise Malformed(f"the sheets {tables[0]!r} and {tables[1]!r} both hold questions. Save each as its own file.")
    return _parse_lines("xlsx", sheets[max(sheets, key=likeness.__getitem__)] if sheets else [], columns, with_answers)


def _sheet_lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the sheet short.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        filled = {column: cell for column, cell in enumerate(cells[:MAX_SHEET_COLUMNS]) if cell.value is not None}
        if filled:
            shown = [""] * (max(filled) + 1)
            for column, cell in filled.items():
                shown[column] = _as_shown(cell.value, cell.number_format or "")
            yield f"row {number}", shown


def _as_shown(value: Any, number_format: str) -> str:
    """A spreadsheet keeps the 007 or 1.50 that it shows as a number and a format."""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    shape = re.fullmatch(r"([$€£]?)(#,##)?(0+)(?:\.(0+))?(%?)", re.sub(r'_.|["\\]', "", number_format.split(";")[0]))
    if not shape:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    currency, grouped, digits, decimals, percent = shape.groups("")
    width = len(digits) + bool(decimals) + len(decimals)
    return f"{currency}{value * 100 if percent else value:0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"


def parse_parquet(content: bytes, columns: Columns, with_answers: bool) -> Parsed:
    arrow, parquet = (
        import_extra(name, "parquet", "Reading a Parquet file") for name in ("pyarrow", "pyarrow.parquet")
    )
    damaged = "its Parquet data is damaged ({}). If it was cut short, copy it again."
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
    except (arrow.ArrowException, OSError) as error:
        raise Malformed(damaged.format(error)) from None
    require_size(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))

    def rows() -> Iterator[Row]:
        size = number = 0
        try:
            for batch in file.iter_batches(batch_size=256):
                require_size(
                    size := size + batch.nbytes
                )  # A repeated value is stored once, so the header can understate.
                for cells in batch.to_pylist():
                    yield f"row {(number := number + 1)}", cells
        except (arrow.ArrowException, OSError) as error:
            raise Malformed(damaged.format(error)) from None

    return parse_rows("parquet", file.schema_arrow.names, rows(), columns, with_answers)
