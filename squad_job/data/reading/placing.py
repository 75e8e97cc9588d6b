"""Locates a file's answers in their contexts, and reports those that were repaired or dropped."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np

from squad_job.data.examples import Span
from squad_job.data.rows.offset_units import (
    CHARACTERS,
    Unit,
    code_points,
    cuts_a_word,
    fits,
    splits_cased_word,
    unit_of,
)
from squad_job.data.rows.records import Claim, Malformed, Record
from squad_job.errors import clipped
from squad_job.runtime import watchdog

log = logging.getLogger(__name__)

Place = tuple[int, int]  # a start, and the end beyond it
_TOO_LONG_FOR_CHANCE = 20  # characters
_MOST_DROPPED = 0.2
_RECORDS_SHOWN = 3
_STRAIGHT_QUOTES = str.maketrans("‘’“”„", "''" + '"""')


@dataclass(kw_only=True)
class Findings:
    offsets_count: Unit = CHARACTERS
    # A line for each question: with an answer that was repaired; with no answer in its context; and with some answers
    # there and some not.
    repaired: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    partly_absent: list[str] = field(default_factory=list)

    def report(self, name: str, answered: int, *, strict: bool, has_offsets: bool) -> None:
        if self.offsets_count != CHARACTERS:
            log.info("%s: its offsets count %s, which fits the most answers", name, self.offsets_count)
        # A file with no offsets at all is an ordinary one, so finding them is no cause for a warning.
        if not (self.dropped or self.partly_absent or (self.repaired and (has_offsets or strict))):
            return
        findings = {
            "had a wrong or missing offset, or a text that the context writes otherwise, now repaired": self.repaired,
            "have no answer that is in their context, so they are scored but not trained on": self.dropped,
            "have a further answer that is not in their context, and only counts in scoring": self.partly_absent,
        }
        summary = f"of {answered} answered questions," + "".join(
            "\n    ".join([f"\n  {len(lines)} {finding}, such as:", *lines[:_RECORDS_SHOWN]])
            for finding, lines in findings.items()
            if lines
        )
        if len(self.dropped) > _MOST_DROPPED * answered:
            raise Malformed(
                f"{summary}\nMore than a fifth would be dropped. Each answer must be a stretch of its context: check "
                "--answer_column and --context_column, or correct the answers. A generative --model has no such need."
            )
        if strict:
            raise Malformed(f"{summary}\n--strict allows none of this. Correct the file, or drop --strict.")
        log.warning("%s: %s", name, summary)


class Finder:
    """Locates answers in one context, even if their offsets are wrong or missing, or they are written otherwise."""

    def __init__(self, context: str, *, is_typeset: bool = False, is_corrected: bool = False) -> None:
        """With `is_typeset`, the context is a document's text, whose hyphens and quotes a label need not match.

        With `is_corrected`, a wrong offset is that of the answer which a person has replaced.
        """
        self._context, self._is_typeset, self._is_corrected = context, is_typeset, is_corrected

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
            if self._is_corrected:
                return self._moved_near(claimed, self.locate(text, None, any_case=any_case))

        def rank(place: Place) -> tuple[int, bool]:
            return 0 if claimed is None else abs(place[0] - claimed), cuts_a_word(context, *place)

        def is_another_case(place: Place) -> bool:
            # "US" is not the "us" of "because".
            is_sure = place[0] == claimed or len(bare) >= _TOO_LONG_FOR_CHANCE or not splits_cased_word(context, *place)
            there = context[slice(*place)]
            return is_sure and there != bare and _normalize(there, _as_composed) != _normalize(bare, _as_composed)

        found = self._nearest_matches(context, bare, claimed, lambda at: (at, at + len(bare)))
        # With an offset to go by, a near occurrence that is spaced or composed otherwise beats a far exact one.
        if claimed is not None or not found:
            found += self._normalized_matches(self._normalized, bare, claimed, lambda _: True)
        if any_case and bare.lower() != bare.upper() and (0, False) not in map(rank, found):
            found += self._normalized_matches(self._caseless, bare, claimed, is_another_case)
        if self._is_typeset and not found:
            found += self._normalized_matches(self._as_typed, bare, claimed, lambda at: not cuts_a_word(context, *at))
        if not found:
            return Span(bare, None)
        first, beyond = min(found, key=rank)
        return Span(context[first:beyond], first)

    def _moved_near(self, offset: int, span: Span) -> Span:
        """Moves a span to the nearest place that has the very same text, as whole words."""

        def whole_words(at: int) -> Place | None:
            return None if cuts_a_word(self._context, at, at + len(span.text)) else (at, at + len(span.text))

        starts = [first for first, _ in self._nearest_matches(self._context, span.text, offset, whole_words)]
        return Span(span.text, min(starts, key=lambda at: abs(at - offset), default=span.start))

    def _normalized_matches(
        self, normalized: "_Normalized", text: str, near: int | None, is_acceptable: Callable[[Place], bool]
    ) -> list[Place]:
        def place_of(at: int) -> Place | None:
            place = normalized.original_span(at, at + len(wanted))
            return place if place and is_acceptable(place) else None

        wanted = _normalize(text, normalized.fold)
        return self._nearest_matches(normalized.text, wanted, normalized.position(near), place_of) if wanted else []

    def _nearest_matches(
        self, searched: str, wanted: str, near: int | None, place_of: Callable[[int], Place | None]
    ) -> list[Place]:
        """Returns the nearest match on each side of `near`. With no `near`: the first, and the first whole-word one."""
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
        return _Normalized(self._context, _as_composed)

    @cached_property
    def _caseless(self) -> "_Normalized":
        return _Normalized(self._context, _in_any_case)

    @cached_property
    def _as_typed(self) -> "_Normalized":
        return _Normalized(self._context, _as_typed)


class _Normalized:
    """Holds a context with each letter folded, and maps positions in that back to the original."""

    def __init__(self, context: str, fold: Callable[[str], str]) -> None:
        self.fold, self.text, self._context = fold, _normalize(context, fold), context
        letters, which = np.unique(code_points(context), return_inverse=True)
        lengths = np.array([len(fold(chr(letter))) for letter in letters.tolist()])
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


def _normalize(text: str, fold: Callable[[str], str]) -> str:
    normalized = text.translate({ord(letter): fold(letter) for letter in set(text)})
    return unicodedata.normalize("NFD", normalized)  # which now only puts each letter's marks in order


@lru_cache(maxsize=1 << 16)
def _as_composed(letter: str) -> str:
    """Folds a letter to NFKD, and whitespace to nothing."""
    return "".join(unicodedata.normalize("NFKD", letter).split()).strip("\ufeff\u200b")


def _in_any_case(letter: str) -> str:
    return (
        _as_composed(letter).casefold().replace("i\u0307", "i").replace("ı", "i")
    )  # Turkish pairs İ with i, I with ı.


def _as_typed(letter: str) -> str:
    """Also drops hyphens and dashes, and makes quotation marks straight."""
    is_hyphen = unicodedata.category(letter) == "Pd" or letter == "\xad"
    return "" if is_hyphen else _in_any_case(letter).translate(_STRAIGHT_QUOTES)


def _forwards(text: str, wanted: str, start: int) -> Iterator[int]:
    while (start := text.find(wanted, start)) >= 0:
        yield start
        start += 1


def _backwards(text: str, wanted: str, before: int) -> Iterator[int]:
    while before > 0 and (before := text.rfind(wanted, 0, before - 1 + len(wanted))) >= 0:
        yield before


def placed_answers(
    name: str, records: Sequence[Record], findings: Findings, *, as_written: bool, is_corrected: bool
) -> list[tuple[Span, ...]]:
    """Returns each record's answers. With `as_written`, they keep their own text, whatever the context has."""
    numbers_by_context: dict[str, list[int]] = defaultdict(list)
    for number, record in enumerate(records):
        if record.answers and not record.marked_impossible:
            numbers_by_context[record.context].append(number)
    claims = {
        context: [claim for number in numbers for claim in records[number].answers]
        for context, numbers in numbers_by_context.items()
    }
    unit = findings.offsets_count = unit_of(claims)

    placed: list[tuple[Span, ...]] = [()] * len(records)
    cut_words: list[bool] = []
    for context, numbers in numbers_by_context.items():
        finder = Finder(context, is_typeset=bool(records[numbers[0]].document), is_corrected=is_corrected)
        moved = unit.in_characters(claims[context], context)
        cut_words += (splits_cased_word(context, start or 0, end) for _, start, end, _ in moved if end is not None)
        each_moved = iter(moved)
        for number in numbers:
            record = records[number]
            own = [_with_text(claim, next(each_moved), record) for claim in record.answers]
            placed[number] = (
                _as_written(record, own, finder) if as_written else _as_found(record, own, finder, findings)
            )
        watchdog.progress()
    if 2 * sum(cut_words) > len(cut_words):
        log.warning(
            "%s: most spans begin or end inside a word. Check that the contexts are as they were labelled, and that "
            "each end lies just beyond its span",
            name,
        )
    return placed


def _with_text(claim: Claim, moved: Claim, record: Record) -> Claim:
    """Returns the answer with a text, and an offset in characters. `moved` is `claim` with converted offsets."""
    text, start, end, _ = moved
    if end is None:
        only_original_fits = moved is not claim and not fits(moved, record.context) and fits(claim, record.context)
        return claim if only_original_fits else moved
    if not (0 <= (start or 0) < end <= len(record.context) and (text := record.context[start:end]).strip()):
        raise Malformed(
            f"{record.where}: the span from {claim.start} to {claim.end} holds no text of the context, which has "
            f"{len(record.context):,} characters. Check --context_column, or give the answer's text."
        )
    return Claim(text, start)


def _as_written(record: Record, claims: list[Claim], finder: Finder) -> tuple[Span, ...]:
    """Keeps each answer's own text, for a generative model. It gets a start only if the context has that very text."""
    given = [*claims, *(Claim(text) for text in dict.fromkeys(record.aliases))]
    pairs = ((claim.text.strip(), finder.locate(claim.text, claim.start, any_case=False)) for claim in given)
    return tuple(found if found.text == text else Span(text, None) for text, found in pairs)


def _as_found(record: Record, claims: list[Claim], finder: Finder, findings: Findings) -> tuple[Span, ...]:
    """Replaces each answer by the context's matching span, and notes in `findings` those repaired or not found."""
    answers, repairs = [], []
    for claim in claims:
        found = finder.locate(claim.text, claim.start)
        if found.start is not None:
            is_moved_yes_or_no = found.start != claim.start and found.text.lower() in ("yes", "no")
            if is_moved_yes_or_no and splits_cased_word(record.context, found.start, found.start + len(found.text)):
                found = Span(claim.text.strip(), None)  # "no" is not the start of "not".
            elif repair := _describe_repair(claim, found, record.context):
                repairs.append(f"{record.where}: {repair}")
        answers.append(found)
    findings.repaired += repairs[:1]
    if absent := [answer for answer in answers if answer.start is None]:
        kind = findings.dropped if absent == answers else findings.partly_absent
        kind.append(f"{record.where}: {clipped(absent[0].text)!r} is not in the context")
    if not record.aliases:
        return tuple(answers)
    texts = {answer.text for answer in answers}
    aliases = [finder.locate(text, None, any_case=False) for text in dict.fromkeys(record.aliases) if text not in texts]
    return (*answers, *aliases)


def _describe_repair(claim: Claim, found: Span, context: str) -> str | None:
    """Describes how the answer that was found differs from the file's, if it does."""
    if claim.start is None:
        return f"{clipped(found.text)!r} is at {found.start}, and had no offset"
    if claim.start >= 0 and context.startswith(claim.text, claim.start):
        return None
    claimed = claim.start + len(claim.text) - len(claim.text.lstrip())
    if claimed != found.start:
        return f"{clipped(found.text)!r} is at {found.start}, not {claimed}"
    return f"{clipped(claim.text)!r} differs from the context's {clipped(found.text)!r} in case, spaces or Unicode form"
