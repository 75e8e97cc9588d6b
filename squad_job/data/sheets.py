"""Writes CSV files that a spreadsheet shows as plain text, and that the reader reads back unchanged."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

MODEL_ANSWER = "model_answer"  # A sheet with this column is one of ours, so the reader undoes `as_cell`.
EXCEL_CELL = 32_767  # characters. Excel cuts a longer cell short.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    table = io.StringIO()
    csv.writer(table).writerows(map(as_cell, row) for part in ([header], rows) for row in part)
    return "\ufeff" + table.getvalue()  # Without that mark, Excel does not take it for UTF-8.


def as_cell(value: object) -> object:
    """Rounds a number, and puts an apostrophe before a text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value


def from_cell(cell: str) -> str:
    """Removes the apostrophe that `as_cell` has added."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell) else cell
