"""Gives the text that a spreadsheet shows for a cell, which stores a date or 1.50 as a number and a format."""

import re
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import Any

from squad_job.data.rows.cells import Unreadable

# Excel shows its built-in date formats as the computer's regional settings say. These are the usual ways.
_SHORT_DATES = ("m/d/yyyy", "mm/dd/yyyy", "dd/mm/yyyy", "d/m/yyyy", "dd.mm.yyyy", "yyyy-mm-dd", "yyyy/m/d")
_BY_FORMAT_ID = {14: _SHORT_DATES, 22: tuple(f"{day} {hour}:mm" for day in _SHORT_DATES for hour in ("h", "hh"))}
_LONG_DATES = ("dddd, mmmm d, yyyy", "dddd, d mmmm yyyy", "d mmmm yyyy", "dd mmmm yyyy")
_TIMES = ("h:mm:ss AM/PM", "hh:mm:ss")
_BY_LOCALE = {"f800": _LONG_DATES, "x-sysdate": _LONG_DATES, "f400": _TIMES, "x-systime": _TIMES}
_FIRST_CUSTOM_ID = 164
_LOCALE_TAG = re.compile(r"\[\$-([^\]]+)\]")
_LITERAL = r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]'


def _is_formatted(cell: Any) -> bool:
    """Tells whether the cell shows anything other than its text, or the digits of a number with no format."""
    if type(cell.value) not in (int, float):
        return not isinstance(cell.value, str)
    # openpyxl calls the built-in formats of East Asian editions "General".
    is_general = cell.number_format == "General" and not 0 < cell.style_array.numFmtId < _FIRST_CUSTOM_ID
    return not (is_general or cell.number_format == "@")


def as_shown(cell: Any) -> str:
    """Formats the cell's value. A number with no format keeps its digits, however narrow its column is."""
    value, code = cell.value, cell.number_format
    if not _is_formatted(cell):
        return f"{value:.15g}" if isinstance(value, float) else str(value).replace("_x000D_", "\r")
    locale = tag[1].lower() if (tag := _LOCALE_TAG.search(code)) else "en"
    ways = _BY_FORMAT_ID.get(cell.style_array.numFmtId) or _BY_LOCALE.get(locale, ())
    try:
        if ways or (code == "General" and type(value) in (int, float)) or _needs_another_language(code, locale):
            readings = [_formatted(value, way) for way in ways]
            return unreadable(cell, "is shown as a region's or a language's settings say", readings)
        return _formatted(value, _LOCALE_TAG.sub("", code))
    except (ArithmeticError, ValueError):
        return unreadable(cell, f"cannot be shown in its format {code[:40]!r}")


def unreadable(cell: Any, reason: str, readings: Sequence[str] = ()) -> Unreadable:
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
            value = _cut_to(value, 60 if re.search(r"h\W*m|\[m", fields) else 3600)
    return str(format_value(value / timedelta(days=1) if isinstance(value, timedelta) else value, code)).strip()


def _cut_to(value: datetime | time | timedelta, seconds: int) -> datetime | time | timedelta:
    if isinstance(value, timedelta):
        return value - value % timedelta(seconds=seconds)
    return value.replace(minute=value.minute if seconds == 60 else 0, second=0, microsecond=0)


def _fields(code: str) -> str:
    return re.sub(rf"{_LITERAL}|general|am/pm|a/p|[^\0-\x7f]", "", code.lower())


def _needs_another_language(code: str, locale: str) -> bool:
    """Tells whether the format has other numerals, eras or calendars, or names that are not English."""
    if "[dbnum" in code.lower() or re.search(r"[gb]|aaa|e(?![+-])", _fields(code)):
        return True
    is_english = re.fullmatch(r"en(-\w+)?|[0-9a-f]?[048c]09|1010409", locale)
    is_another_calendar = re.fullmatch(r"[0-9a-f]{5,}|.*,.*", locale)
    return not is_english and bool(is_another_calendar or re.search("mmm|ddd", _fields(code)) or "AM/PM" in code)
