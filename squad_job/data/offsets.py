"""Finds an answer in its context when the file's offset is wrong or missing."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from squad_job.data.examples import Span


def is_in_place(answer: Span, context: str) -> bool:
    return answer.start is not None and answer.start >= 0 and context.startswith(answer.text, answer.start)


def locate(answer: Span, context: str) -> Span:
    """The answer as an exact slice of the context, with no outer whitespace. Its `start` is None if it is not there."""
    text = answer.text.strip()
    claimed = None if answer.start is None or answer.start < 0 else answer.start + answer.text.index(text)
    if claimed is not None:
        if context.startswith(text, claimed):
            return Span(text, claimed)
        # JavaScript and Java count a character beyond U+FFFF as two.
        before = context.encode("utf-16-le", "surrogatepass")[: 2 * claimed].decode("utf-16-le", "replace")
        if context.startswith(text, len(before)):
            return Span(text, len(before))

    exact = [(start, start + len(text)) for start in _occurrences(text, context)]
    # With an offset to go by, a near occurrence that is spaced or composed otherwise beats a far exact one.
    found = exact if exact and claimed is None else exact + _loose_occurrences(text, context)
    if not found:
        return Span(text, None)
    if claimed is None:
        start, end = min(found, key=lambda place: _cuts_a_word(context, *place))
    else:
        start, end = min(found, key=lambda place: (abs(place[0] - claimed), _cuts_a_word(context, *place)))
    return Span(context[start:end], start)


def _occurrences(text: str, context: str) -> Iterator[int]:
    start = -1
    while (start := context.find(text, start + 1)) >= 0:
        yield start


def _cuts_a_word(context: str, start: int, end: int) -> bool:
    return any(0 < edge < len(context) and context[edge - 1 : edge + 1].isalnum() for edge in (start, end))


def _loose_occurrences(text: str, context: str) -> list[tuple[int, int]]:
    wanted = _fold(text)[0]
    folded, starts, ends = _fold_context(context)
    places = ((at, at + len(wanted)) for at in _occurrences(wanted, folded)) if wanted else ()
    return [(starts[at], ends[beyond]) for at, beyond in places if at in starts and beyond in ends]


def _fold(text: str) -> tuple[str, dict[int, int], dict[int, int]]:
    """The text in one normal form with no whitespace, and the original edges of each letter with its marks."""
    pieces: list[str] = []
    starts, ends = {}, {}
    length = first = 0
    for beyond in range(1, len(text) + 1):
        if beyond == len(text) or not unicodedata.combining(text[beyond]):
            piece = "".join(unicodedata.normalize("NFKD", text[first:beyond]).split()).strip("\ufeff\u200b")
            if piece:
                starts[length], ends[length + len(piece)] = first, beyond
                pieces.append(piece)
                length += len(piece)
            first = beyond
    return "".join(pieces), starts, ends


_fold_context = lru_cache(maxsize=2)(_fold)  # A context's questions come together.
