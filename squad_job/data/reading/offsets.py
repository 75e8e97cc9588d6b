"""Finds an answer in its context when the file's offset is wrong or missing, or its text is written otherwise."""

import unicodedata
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np

from squad_job.data.examples import Span
from squad_job.data.reading.offset_units import code_points, cuts_a_word, splits_cased_word

Place = tuple[int, int]  # a start, and the end beyond it
_TOO_LONG_FOR_CHANCE = 20  # characters


class Finder:
    """Locates answers in one context, which it normalizes only once."""

    def __init__(self, context: str) -> None:
        self._context = context

    def locate(self, text: str, start: int | None, *, any_case: bool = True) -> Span:
        """Returns the answer as a slice of the context with no outer spaces. If it is absent, `start` is None."""
        context, bare = self._context, text.strip()
        claimed = None if start is None or start < 0 else start + text.index(bare)
        if claimed is not None:
            if context.startswith(bare, claimed):
                return Span(bare, claimed)
            # A file that two tools wrote may count UTF-16 units here and there.
            if context.startswith(bare, at := int(self._utf16_ends.searchsorted(claimed, "right"))):
                return Span(bare, at)

        def rank(place: Place) -> tuple[int, bool]:
            return 0 if claimed is None else abs(place[0] - claimed), cuts_a_word(context, *place)

        def is_another_case(place: Place) -> bool:
            # "US" is not the "us" of "because".
            is_sure = place[0] == claimed or len(bare) >= _TOO_LONG_FOR_CHANCE
            is_whole = not splits_cased_word(context, *place)
            return (is_sure or is_whole) and _differs_in_case(context[slice(*place)], bare)

        found = self._nearest_matches(context, bare, claimed, lambda at: (at, at + len(bare)))
        # With an offset to go by, a near occurrence that is spaced or composed otherwise beats a far exact one.
        if claimed is not None or not found:
            found += self._normalized_matches(self._normalized, bare, claimed, lambda _: True)
        if any_case and bare.lower() != bare.upper() and (0, False) not in map(rank, found):
            found += self._normalized_matches(self._caseless, bare, claimed, is_another_case)
        if not found:
            return Span(bare, None)
        first, beyond = min(found, key=rank)
        return Span(context[first:beyond], first)

    def _normalized_matches(
        self, normalized: "_Normalized", text: str, near: int | None, suits: Callable[[Place], bool]
    ) -> list[Place]:
        def place_of(at: int) -> Place | None:
            place = normalized.original_span(at, at + len(wanted))
            return place if place and suits(place) else None

        wanted = _normalize(text, normalized.caseless)
        return self._nearest_matches(normalized.text, wanted, normalized.position(near), place_of) if wanted else []

    def _nearest_matches(
        self, searched: str, wanted: str, near: int | None, place_of: Callable[[int], Place | None]
    ) -> list[Place]:
        """Returns the nearest match on each side of `near`, or else the first, and the first that cuts no word."""
        later = filter(None, map(place_of, _forwards(searched, wanted, near or 0)))
        if near is not None:
            earlier = filter(None, map(place_of, _backwards(searched, wanted, near)))
            return [*islice(earlier, 1), *islice(later, 1)]
        first = list(islice(later, 1))
        if first and cuts_a_word(self._context, *first[0]):
            first += islice((place for place in later if not cuts_a_word(self._context, *place)), 1)
        return first

    @cached_property
    def _utf16_ends(self) -> np.ndarray:
        return np.cumsum(1 + (code_points(self._context) > 0xFFFF))

    @cached_property
    def _normalized(self) -> "_Normalized":
        return _Normalized(self._context, caseless=False)

    @cached_property
    def _caseless(self) -> "_Normalized":
        return _Normalized(self._context, caseless=True)


def _differs_in_case(text: str, other: str) -> bool:
    """Tells whether two texts, which match when case is ignored, differ in case."""
    return text != other and _normalize(text, False) != _normalize(other, False)


class _Normalized:
    """Holds a context in NFKD with no whitespace, and maps positions in that back to the original."""

    def __init__(self, context: str, *, caseless: bool) -> None:
        self.caseless, self.text, self._context = caseless, _normalize(context, caseless), context
        letters, which = np.unique(code_points(context), return_inverse=True)
        lengths = np.array([len(_normalize_letter(chr(letter), caseless)) for letter in letters.tolist()])
        self._edges = np.concatenate([[0], np.cumsum(lengths[which])])

    def position(self, offset: int | None) -> int | None:
        return None if offset is None else int(self._edges[min(offset, len(self._context))])

    def original_span(self, first: int, beyond: int) -> Place | None:
        """Maps a normalized span to the original. Returns None if it splits a character, or one from its accents."""
        start, end = int(self._edges.searchsorted(first, "right")) - 1, int(self._edges.searchsorted(beyond))
        if (self._edges[start], self._edges[end]) != (first, beyond):
            return None
        splits_accent = any(
            0 < edge < len(self._context) and unicodedata.combining(self._context[edge]) for edge in (start, end)
        )
        return None if splits_accent else (start, end)


def _normalize(text: str, caseless: bool) -> str:
    normalized = text.translate({ord(letter): _normalize_letter(letter, caseless) for letter in set(text)})
    return unicodedata.normalize("NFD", normalized)  # which now only puts each letter's marks in order


@lru_cache(maxsize=1 << 16)
def _normalize_letter(letter: str, caseless: bool) -> str:
    normalized = "".join(unicodedata.normalize("NFKD", letter).split()).strip("\ufeff\u200b")
    # Turkish pairs İ with i, and I with ı.
    return normalized.casefold().replace("i\u0307", "i").replace("ı", "i") if caseless else normalized


def _forwards(text: str, wanted: str, start: int) -> Iterator[int]:
    while (start := text.find(wanted, start)) >= 0:
        yield start
        start += 1


def _backwards(text: str, wanted: str, before: int) -> Iterator[int]:
    while before > 0 and (before := text.rfind(wanted, 0, before - 1 + len(wanted))) >= 0:
        yield before
