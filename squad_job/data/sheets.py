"""Writes CSV files that a spreadsheet shows as plain text, and that the reader reads back unchanged."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from squad_job.data.examples import Span

MODEL_ANSWER = "model_answer"  # A sheet with this column is one of ours, so the reader undoes `kept_as_text`.
EXCEL_CELL = 32_767  # characters. Excel cuts a longer cell short.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# A spreadsheet saves these back in its own form, as 3.5 for 3.50 or 05-Mar for March 5. A plain integer is safe.
_CONVERTED = re.compile(
    rf"'*+(?!(?:0|[1-9]\d{{0,10}})\Z)(?=.{{1,40}}\Z)\s*"
    rf"(?:true|false|(?=\D*\d)(?:[\d\s.,:/%()$€£¥+\-et]|{_MONTH}|[ap]m)+)\s*\Z",
    re.IGNORECASE | re.DOTALL,
)


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]], guard: Callable[[str], str]) -> str:
    """Writes a table with its numbers rounded. `guard` is `no_formula`, or for a sheet to read back `kept_as_text`."""

    def as_cell(value: object) -> object:
        return guard(value) if isinstance(value, str) else round(value, 4) if isinstance(value, float) else value

    table = io.StringIO()
    csv.writer(table).writerows(map(as_cell, row) for row in chain([header], rows))
    return "\ufeff" + table.getvalue()  # Without that mark, Excel does not take it for UTF-8.


def no_formula(text: str) -> str:
    """Puts an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def kept_as_text(text: str) -> str:
    """Puts an apostrophe before a text that a spreadsheet would run, or would save back as another number or date."""
    return f"'{text}" if _FORMULA.match(text) or _CONVERTED.match(text) else text


def from_cell(cell: str) -> str:
    """Undoes `kept_as_text`."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and kept_as_text(cell[1:]) == cell else cell


def label_cells(spans: Sequence[Span]) -> list[object]:
    """Returns the cells `answer` and `answer_start`, as the reader takes them. Several answers are JSON lists."""
    answers = list(dict.fromkeys(spans))
    texts, starts = [each.text for each in answers], [each.start for each in answers]
    if len(texts) > 1 or any(text.lstrip().startswith(("[", "{", "(", "array(")) for text in texts):
        return [json.dumps(texts, ensure_ascii=False), json.dumps(starts)]
    return [*texts, *starts] or ["", ""]
