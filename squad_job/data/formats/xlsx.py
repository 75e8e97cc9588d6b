"""Parses Excel workbooks. Each cell is read as the text that the spreadsheet shows."""

import io
import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from squad_job.data.formats._xlsx_cells import as_shown, unreadable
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
    openpyxl, _ = (import_extra(name, "xlsx", "Reading an xlsx file") for name in ("openpyxl", "xlfmt"))

    @cache
    def formulas(title: str) -> set[str]:
        sheet = openpyxl.load_workbook(io.BytesIO(content), read_only=True)[title]
        return {
            cell.coordinate for cells in _rows(sheet) for cell in cells[:MAX_SHEET_COLUMNS] if cell.data_type == "f"
        }

    try:
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        sheets = {sheet.title: list(_sheet_lines(sheet, formulas)) for sheet in workbook.worksheets}
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise Malformed(
            f"its workbook cannot be read ({clipped(str(error), 200)}). Save it again as xlsx or CSV."
        ) from None
    likeness = {title: find_header(lines, columns)[0] for title, lines in sheets.items()}
    if len(tables := [title for title in sheets if likeness[title][0]]) > 1:
        raise Malformed(f"the sheets {tables[0]!r} and {tables[1]!r} both hold questions. Save each as its own file.")
    return parse_lines("xlsx", sheets[max(sheets, key=likeness.__getitem__)] if sheets else [], columns, with_answers)


def _sheet_lines(sheet: Any, formulas: Callable[[str], set[str]]) -> Iterator[Line]:
    for number, cells in enumerate(_rows(sheet), 1):
        shown = {}
        for column, cell in enumerate(cells[:MAX_SHEET_COLUMNS]):
            if cell.value is not None:
                shown[column] = as_shown(cell)
            elif cell.data_type == "n" and hasattr(cell, "coordinate") and cell.coordinate in formulas(sheet.title):
                shown[column] = unreadable(cell, "has a formula whose result was never saved")
        if shown:
            yield f"row {number}", [shown.get(column, "") for column in range(max(shown) + 1)]


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the sheet short.
    return sheet.iter_rows()


FORMAT = Format(parse_xlsx, first_bytes=(b"PK\x03\x04", _OLD_WORKBOOK))
