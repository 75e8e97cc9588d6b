"""Converts a file's offsets to characters, from the unit that it states or else from the one that fits its answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from squad_job.data.rows.records import Claim, Malformed, Record

_EXTRA_UNITS_FROM = {"characters": (), "UTF-16 units": (0x10000,), "UTF-8 bytes": (0x80, 0x800, 0x10000)}
# A browser or an editor shows CRLF as one character, and a file may have lost its CRs since it was labelled.
_AS_WRITTEN, _CRLF_AS_ONE, _LF_AS_TWO = "", ", with CRLF as one", ", with each line end as two"


class Unit(NamedTuple):
    letters: str = "characters"
    line_ends: str = _AS_WRITTEN

    def __str__(self) -> str:
        return self.letters + self.line_ends

    def in_characters(self, claims: Sequence[Claim], context: str) -> list[Claim]:
        """Converts the answers' offsets from this unit, such as UTF-8 bytes, to indices into `context`."""
        if self == WORDS:
            # Answers with no text are skipped: any word offsets would seem to fit, and so prove nothing.
            starts = dict(enumerate(start for start, _ in _word_edges(context)))
            return [c._replace(start=starts.get(c.start, c.start)) if c.text and c.start else c for c in claims]
        plain_letters = self.letters == CHARACTERS.letters or context.isascii()
        if plain_letters and (self.line_ends == _AS_WRITTEN or "\n" not in context):
            return list(claims)
        edges = np.concatenate([[0], np.cumsum(self._units_per_character(code_points(context)))])

        def converted(offset: int | None) -> int | None:
            if offset is None or offset < 0:
                return offset
            return int(edges.searchsorted(offset, "right")) - 1 + max(offset - int(edges[-1]), 0)

        return [Claim(claim.text, converted(claim.start), converted(claim.end)) for claim in claims]

    def _units_per_character(self, codes: np.ndarray) -> np.ndarray:
        widths = np.ones(len(codes), np.int64)
        for lowest in _EXTRA_UNITS_FROM[self.letters]:
            widths += codes >= lowest
        is_lf, follows_cr = codes == ord("\n"), np.concatenate([[False], codes[:-1] == ord("\r")])
        if self.line_ends == _CRLF_AS_ONE:
            widths -= is_lf & follows_cr
        elif self.line_ends == _LF_AS_TWO:
            widths += is_lf & ~follows_cr
        return widths


CHARACTERS, WORDS = Unit(), Unit("words")
_UNITS = [Unit(letters, ends) for ends, letters in product((_AS_WRITTEN, _CRLF_AS_ONE, _LF_AS_TWO), _EXTRA_UNITS_FROM)]
_UNITS.append(WORDS)
PLAIN_UNITS = [unit for unit in _UNITS if unit.line_ends == _AS_WRITTEN]


def unit_of(by_context: Mapping[str, Sequence[Claim]]) -> Unit:
    """Guesses what a file's offsets count: the unit that locates the most answers. A tie goes to the simplest."""
    misfits = {
        context: wrong
        for context, claims in by_context.items()
        if (wrong := [claim for claim in claims if claim.start is not None and not fits(claim, context)])
    }
    gains = {CHARACTERS: 0}
    for unit in _UNITS[1:]:
        if any(any(fit for fit, _ in _fits_after_before(unit, wrong, text)) for text, wrong in misfits.items()):
            votes = [vote for context, own in by_context.items() for vote in _fits_after_before(unit, own, context)]
            fitting, fitting_as_characters = map(sum, zip(*votes, strict=True))
            if 2 * fitting >= len(votes):  # Among offsets that are all wrong, some fit by chance.
                gains[unit] = fitting - fitting_as_characters
    return max(gains, key=gains.__getitem__)


def _fits_after_before(unit: Unit, claims: Sequence[Claim], context: str) -> list[tuple[bool, bool]]:
    """Tells, for each offset that converting from `unit` changes, whether its answer is there after, and before."""
    pairs = zip(unit.in_characters(claims, context), claims, strict=True)
    return [(fits(moved, context), fits(claim, context)) for moved, claim in pairs if moved != claim]


def from_stated_units(records: list[Record]) -> list[Record]:
    """Gives a text and a character offset to each answer whose keys say that they count tokens or bytes.

    An end lies just beyond its span, unless a span of tokens starts at its own end: then the file's ends are inclusive.
    """
    stated = [claim for record in records for claim in record.answers if claim.unit]
    if not stated:
        return records
    includes_end = any(claim.start == claim.end and claim.start for claim in stated)
    return [_converted(record, includes_end) if any(c.unit for c in record.answers) else record for record in records]


def _converted(record: Record, includes_end: bool) -> Record:
    """Converts a record's token or byte offsets to characters, and fills in the text of answers given as spans."""
    edges = _token_edges(record) if any(claim.unit == "tokens" for claim in record.answers) else []
    claims = []
    for claim in record.answers:
        start, end = claim.start, claim.end
        if not claim.unit or start is None:
            claims.append(Claim(claim.text, start, end))
            continue
        if start == end == 0 and (record.marked_impossible or not includes_end):
            continue  # It says "no answer".
        if claim.unit == "bytes":
            _, start, end, _ = Unit("UTF-8 bytes").in_characters([claim], record.context)[0]
        else:
            start = edges[start][0] if 0 <= start < len(edges) else None
            if end is not None:
                end = edges[last][1] if 0 <= (last := end - (not includes_end)) < len(edges) else -1
        if end is None:
            claims.append(Claim(claim.text, start))
        elif start is not None and 0 <= start < end <= len(record.context) and record.context[start:end].strip():
            claims.append(Claim(record.context[start:end], start))
        else:
            raise Malformed(
                f"{record.where}: the {claim.unit} from {claim.start} to {claim.end} are no text of the context. Check "
                "--context_column, or give the answer's text."
            )
    return replace(record, answers=tuple(claims), tokens=())


def _token_edges(record: Record) -> Sequence[tuple[int, int]]:
    if not record.tokens:
        return _word_edges(record.context)
    starts = accumulate((len(token) + 1 for token in record.tokens), initial=0)
    return [(start, start + len(token)) for start, token in zip(starts, record.tokens, strict=False)]


def fits(claim: Claim, context: str) -> bool:
    """Tells whether the answer stands at its offset, counted in characters."""
    text, start, end, _ = claim
    if start is None or start < 0:
        return False
    if end is None:
        return context.startswith(text, start) or context[start : start + len(text)].lower() == text.lower()
    # With no text to compare, a span fits if it holds whole words.
    text = context[start:end]
    return start < end <= len(context) and text == text.strip() and not cuts_a_word(context, start, end)


def cuts_a_word(context: str, start: int, end: int) -> bool:
    return any(0 < edge < len(context) and context[edge - 1 : edge + 1].isalnum() for edge in (start, end))


def splits_cased_word(context: str, start: int, end: int) -> bool:
    """Tells whether an edge of the span lies between two cased letters. Uncased scripts often have no spaces."""
    pairs = (context[edge - 1 : edge + 1] for edge in (start, end) if 0 < edge < len(context))
    return any(all(letter.lower() != letter.upper() for letter in pair) for pair in pairs)


def _word_edges(context: str) -> list[tuple[int, int]]:
    return [word.span() for word in re.finditer(r"[^ \t\r\n]+", context)]


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
