"""Finds the header in the lines of a CSV file or a sheet, which may begin with a title or notes."""

from collections.abc import Iterable, Iterator, Sequence

from squad_job.data.rows.columns import parse_rows
from squad_job.data.rows.names import header_likeness
from squad_job.data.rows.records import Columns, Malformed, Parsed, Row

Line = tuple[str, list[str]]  # where it is, and its cells
HEADER_WITHIN = 50  # rows; a title or notes may come first


def find_header(lines: Sequence[Line], columns: Columns) -> tuple[tuple[bool, int, int], int]:
    """Returns the likeliest header's score and row number. With no known names, it is the row of most short cells."""

    def likeness(cells: list[str]) -> tuple[bool, int, int]:
        filled = [cell for cell in cells if cell.strip()]
        return *header_likeness(cells, columns), len(filled) if all(len(cell) < 40 for cell in filled) else 0

    scores = [likeness(cells) for _, cells in lines[:HEADER_WITHIN]] or [(False, 0, 0)]
    number = next((n for n, score in enumerate(scores) if score[0]), scores.index(max(scores)))
    return scores[number], number


def parse_lines(format_name: str, lines: Sequence[Line], columns: Columns, with_answers: bool) -> Parsed:
    if not any(cell.strip() for _, cells in lines for cell in cells):
        return Parsed(format_name, [])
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
            yield where, dict(zip(names, cells, strict=False))
