"""Finds a column of offsets whatever its name, by whether the answers stand at its values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from squad_job.data.reading.offset_units import PLAIN_UNITS, fits
from squad_job.data.rows.cells import as_list, offset_of, unprinted
from squad_job.data.rows.offset_names import names_a_place, names_a_range, names_an_end
from squad_job.data.rows.records import Claim, Malformed

_LEAST_EVIDENCE = 3  # different offsets that fit, for a column whose name says nothing of offsets


class Answered(NamedTuple):
    cells: Mapping[str, Any]
    context: str
    answer: str


def fitting_column(names: Sequence[str], rows: Sequence[Answered]) -> str | None:
    """Gives the column that places the most answers, if that is over half of them."""
    counts = {name: _count_fitting(name, rows) for name in names if not names_an_end(name)}
    return max((name for name in counts if 2 * counts[name] > len(rows)), key=counts.__getitem__, default=None)


def _count_fitting(name: str, rows: Sequence[Answered]) -> int:
    claims = [(Claim(row.answer, next(iter(offsets_in(row.cells.get(name))), None)), row.context) for row in rows]
    claims = [(claim, context) for claim, context in claims if claim.start is not None]
    if not (names_a_place(name) or names_a_range(name)):
        starts = [claim.start for claim, context in claims if fits(claim, context)]
        return len(starts) if len(set(starts)) >= _LEAST_EVIDENCE else 0
    counts = [sum(fits(unit.in_characters([c], context)[0], context) for c, context in claims) for unit in PLAIN_UNITS]
    from_one = sum(fits(Claim(claim.text, (claim.start or 0) - 1), context) for claim, context in claims)
    return max(*counts, from_one)


def offsets_in(cell: Any) -> list[int | None]:
    """Reads a cell's offsets. One that holds something else has none, so its answer is found by its text."""
    try:
        items = as_list(unprinted(cell))
        return [offset_of(item[0] if isinstance(item, list) and item else item) for item in items]
    except Malformed:
        return []
