"""Excel workbooks. Each cell is read as the text that the spreadsheet shows."""

import datetime
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from squad_job.data.formats.base import Format
from squad_job.data.reading.content import require_size
from squad_job.data.rows.records import Columns, Malformed, Parsed
from squad_job.data.rows.sheets import Line, find_header, parse_lines
from squad_job.errors import clipped
from squad_job.runtime.plugins import import_extra

MAX_SHEET_COLUMNS = 1000
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"


def parse_xlsx(content: bytes, columns: Columns, with_answers: bool) -> Parsed:
    if content.startswith(_OLD_WORKBOOK):
        raise Malformed("it is an old .xls workbook, or one with a password. Save it as xlsx or CSV.")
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
    likeness = {title: find_header(lines, columns)[0] for title, lines in sheets.items()}
    if len(tables := [title for title in sheets if likeness[title][0]]) > 1:
        raise Malformed(f"the sheets {tables[0]!r} and {tables[1]!r} both hold questions. Save each as its own file.")
    return parse_lines("xlsx", sheets[max(sheets, key=likeness.__getitem__)] if sheets else [], columns, with_answers)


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


FORMAT = Format(parse_xlsx, first_bytes=(b"PK\x03\x04", _OLD_WORKBOOK))
