"""Locates a file's answers in their contexts, and reports those that were repaired or dropped."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from squad_job.data.examples import Span
from squad_job.data.markers import is_marker
from squad_job.data.reading.offset_units import CHARACTERS, Unit, fits, splits_cased_word, unit_of
from squad_job.data.reading.offsets import Finder
from squad_job.data.rows.records import Claim, Malformed, Record
from squad_job.errors import clipped
from squad_job.runtime import watchdog

log = logging.getLogger(__name__)

_MOST_DROPPED = 0.2
_RECORDS_SHOWN = 3


@dataclass(kw_only=True)
class Findings:
    offsets_count: Unit = CHARACTERS
    markers: set[str] = field(default_factory=set)  # with which the file says "no answer"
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


def without_markers(record: Record, findings: Findings) -> Record:
    """Turns answers such as CANNOTANSWER into "no answer". Half of the labellers suffice, as in QuAC's scorer."""
    markers = [claim for claim in record.answers if is_marker(claim.text, record.context)]
    if not markers:
        return record
    findings.markers.update(claim.text.strip() for claim in markers)
    if 2 * len(markers) >= len(record.answers):
        return replace(record, answers=(), marked_impossible=True)
    return replace(
        record, answers=tuple(claim for claim in record.answers if not is_marker(claim.text, record.context))
    )


def placed_answers(
    name: str, records: Sequence[Record], findings: Findings, *, as_written: bool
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
        finder, moved = Finder(context), unit.in_characters(claims[context], context)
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
        is_exception = moved is not claim and not fits(moved, record.context) and fits(claim, record.context)
        return claim if is_exception else moved
    if not (0 <= (start or 0) < end <= len(record.context) and (text := record.context[start:end]).strip()):
        raise Malformed(
            f"{record.where}: the span from {claim.start} to {claim.end} holds no text of the context, which has "
            f"{len(record.context):,} characters. Check --context_column, or give the answer's text."
        )
    return Claim(text, start)


def _as_written(record: Record, claims: list[Claim], finder: Finder) -> tuple[Span, ...]:
    given = [*claims, *(Claim(text) for text in dict.fromkeys(record.aliases))]
    pairs = ((claim.text.strip(), finder.locate(claim.text, claim.start, any_case=False)) for claim in given)
    return tuple(found if found.text == text else Span(text, None) for text, found in pairs)


def _as_found(record: Record, claims: list[Claim], finder: Finder, findings: Findings) -> tuple[Span, ...]:
    answers = [finder.locate(claim.text, claim.start) for claim in claims]
    for number, (claim, found) in enumerate(zip(claims, answers, strict=True)):
        if found.start not in (None, claim.start) and _is_yes_or_no_in_a_word(found, record.context):
            answers[number] = Span(claim.text.strip(), None)
    repairs = []
    for claim, found in zip(claims, answers, strict=True):
        if found.start is not None and (repair := _repair(claim, found, record.context)):
            repairs.append(f"{record.where}: {repair}")
    findings.repaired += repairs[:1]
    if absent := [answer for answer in answers if answer.start is None]:
        kind = findings.dropped if absent == answers else findings.partly_absent
        kind.append(f"{record.where}: {clipped(absent[0].text)!r} is not in the context")
    if not record.aliases:
        return tuple(answers)
    texts = {answer.text for answer in answers}
    aliases = [finder.locate(text, None, any_case=False) for text in dict.fromkeys(record.aliases) if text not in texts]
    return (*answers, *aliases)


def _is_yes_or_no_in_a_word(answer: Span, context: str) -> bool:
    start = answer.start or 0
    return answer.text.lower() in ("yes", "no") and splits_cased_word(context, start, start + len(answer.text))


def _repair(claim: Claim, found: Span, context: str) -> str | None:
    if claim.start is None:
        return f"{clipped(found.text)!r} is at {found.start}, and had no offset"
    if claim.start >= 0 and context.startswith(claim.text, claim.start):
        return None
    claimed = claim.start + len(claim.text) - len(claim.text.lstrip())
    if claimed != found.start:
        return f"{clipped(found.text)!r} is at {found.start}, not {claimed}"
    return f"{clipped(claim.text)!r} differs from the context's {clipped(found.text)!r} in case, spaces or Unicode form"
