"""Parses Excel workbooks. A cell is stored as a value and a format, and is read as the text that those show."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, time, timedelta
from functools import cache
from typing import Any

from squad_job.data.formats.base import Format, require_size
from squad_job.data.formats.delimited import Line, find_header, parse_lines
from squad_job.data.rows.cells import Unreadable
from squad_job.data.rows.records import Columns, Malformed, Parsed
from squad_job.errors import clipped
from squad_job.runtime.plugins import import_extra

MAX_SHEET_COLUMNS = 1000
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
# Excel shows its built-in date formats as the computer's regional settings say. These are the usual ways.
_SHORT_DATES = ("m/d/yyyy", "mm/dd/yyyy", "dd/mm/yyyy", "d/m/yyyy", "dd.mm.yyyy", "yyyy-mm-dd", "yyyy/m/d")
_BY_FORMAT_ID = {14: _SHORT_DATES, 22: tuple(f"{day} {hour}:mm" for day in _SHORT_DATES for hour in ("h", "hh"))}
_LONG_DATES = ("dddd, mmmm d, yyyy", "dddd, d mmmm yyyy", "d mmmm yyyy", "dd mmmm yyyy")
_TIMES = ("h:mm:ss AM/PM", "hh:mm:ss")
_BY_LOCALE = {"f800": _LONG_DATES, "x-sysdate": _LONG_DATES, "f400": _TIMES, "x-systime": _TIMES}
_FIRST_CUSTOM_ID = 164
_LOCALE_TAG = re.compile(r"\[\$-([^\]]+)\]")
_LITERAL = r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]'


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
        return {cell.coordinate for cells in _rows(sheet) for cell in cells if cell.data_type == "f"}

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
        for column, cell in enumerate(cells):
            if cell.value is not None:
                shown[column] = _as_shown(cell)
            elif cell.data_type == "n" and hasattr(cell, "coordinate") and cell.coordinate in formulas(sheet.title):
                shown[column] = _unreadable(cell, "has a formula whose result was never saved")
        if shown:
            yield f"row {number}", [shown.get(column, "") for column in range(max(shown) + 1)]


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the sheet short.
    return (cells[:MAX_SHEET_COLUMNS] for cells in sheet.iter_rows())


def _as_shown(cell: Any) -> str:
    """Formats the cell's value. A number with no format keeps its digits, however narrow its column is."""
    value, code = cell.value, cell.number_format
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")
    is_number, format_id = type(value) in (int, float), cell.style_array.numFmtId
    # openpyxl calls the built-in formats of East Asian editions "General".
    is_east_asian = is_number and code == "General" and 0 < format_id < _FIRST_CUSTOM_ID
    if is_number and code in ("General", "@") and not is_east_asian:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    locale = tag[1].lower() if (tag := _LOCALE_TAG.search(code)) else "en"
    regional_formats = _BY_FORMAT_ID.get(format_id) or _BY_LOCALE.get(locale, ())
    try:
        if regional_formats or is_east_asian or _needs_another_language(code, locale):
            readings = [_formatted(value, each) for each in regional_formats]
            return _unreadable(cell, "is shown as a region's or a language's settings say", readings)
        return _formatted(value, _LOCALE_TAG.sub("", code))
    except (ArithmeticError, ValueError):
        return _unreadable(cell, f"cannot be shown in its format {code[:40]!r}")


def _unreadable(cell: Any, reason: str, readings: Sequence[str] = ()) -> Unreadable:
    text = Unreadable(f"the cell {cell.coordinate} {reason}. Type what it shows as text, or save the sheet as CSV.")
    text.readings = readings
    return text


def _formatted(value: Any, code: str) -> str:
    from xlfmt import format_value

    if isinstance(value, datetime | time | timedelta):
        # xlfmt drops a bare dot from a date, and rounds to the last unit shown where Excel cuts the rest off.
        code = re.sub(rf"{_LITERAL}|(\.)(?!0)", lambda found: r"\." if found[1] else found[0], code)
        fields = _fields(code)
        if "s" not in fields:
            value = _rounded_down(value, 60 if re.search(r"h\W*m|\[m", fields) else 3600)
    return str(format_value(value / timedelta(days=1) if isinstance(value, timedelta) else value, code)).strip()


def _rounded_down(value: datetime | time | timedelta, seconds: int) -> datetime | time | timedelta:
    if isinstance(value, timedelta):
        return value - value % timedelta(seconds=seconds)
    return value.replace(minute=value.minute if seconds == 60 else 0, second=0, microsecond=0)


def _fields(code: str) -> str:
    """Strips a number format down to the letters that stand for parts of a value, such as y, m and d."""
    return re.sub(rf"{_LITERAL}|general|am/pm|a/p|[^\0-\x7f]", "", code.lower())


def _needs_another_language(code: str, locale: str) -> bool:
    """Tells whether the format has other numerals, eras or calendars, or names that are not English."""
    if "[dbnum" in code.lower() or re.search(r"[gb]|aaa|e(?![+-])", _fields(code)):
        return True
    is_english = re.fullmatch(r"en(-\w+)?|[0-9a-f]?[048c]09|1010409", locale)
    is_another_calendar = re.fullmatch(r"[0-9a-f]{5,}|.*,.*", locale)
    return not is_english and bool(is_another_calendar or re.search("mmm|ddd", _fields(code)) or "AM/PM" in code)


FORMAT = Format(parse_xlsx, first_bytes=(b"PK\x03\x04", _OLD_WORKBOOK))
