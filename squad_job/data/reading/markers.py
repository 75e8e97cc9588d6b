"""Recognises the words and marks with which files say "no answer", and settles the records that also give one."""

import logging
import re
from dataclasses import replace

from squad_job.data.rows.offset_units import splits_cased_word
from squad_job.data.rows.records import Claim, Malformed, Record
from squad_job.errors import count_of

log = logging.getLogger(__name__)

_CODES = {"cannotanswer", "answernotfound", "noanswer", "noanswerpresent", "notanswerable", "unanswerable"}
# These only fill the answer's cell of a question that is marked as unanswerable.
_PLACEHOLDERS = _CODES | {"", "na", "nan", "none", "null", "unknown", "impossible"}


def is_marker(text: str, context: str) -> bool:
    """Tells whether an answer's text means "no answer".

    Plain words that the context has are a real answer. A code is not: QuAC and SubjQA append theirs to each context.
    """
    if len(text) > 30 or _letters(text) not in _CODES:
        return False
    is_code = re.fullmatch(r"CANNOTANSWER|ANSWERNOTFOUND|NO_?ANSWER|\[.*\]|<.*>", text.strip())
    return bool(is_code) or text.strip(" .").lower() not in context.lower()


def without_markers(record: Record, markers: set[str]) -> Record:
    """Turns answers such as CANNOTANSWER into "no answer", and adds their texts to `markers`."""
    found = [claim for claim in record.answers if is_marker(claim.text, record.context)]
    if not found:
        return record
    markers.update(claim.text.strip() for claim in found)
    if 2 * len(found) >= len(record.answers):  # Half of the labellers suffice, as in QuAC's scorer.
        return replace(record, answers=(), marked_impossible=True)
    return replace(record, answers=tuple(claim for claim in record.answers if claim not in found))


def without_contradictions(name: str, records: list[Record], *, strict: bool) -> list[Record]:
    """Settles the questions that are marked is_impossible and also have an answer.

    The answer counts, as in SQuAD's scorer, if it is in the context or the file's answers are yes and no. Any other
    text, such as "not stated", only repeats the mark.
    """
    marked = [number for number, record in enumerate(records) if record.marked_impossible and record.answers]
    if not marked:
        return records
    has_yes = any(_short_text(claim) == "yes" for record in records for claim in record.answers)

    def is_real(claim: Claim, context: str) -> bool:
        if _short_text(claim) in ("yes", "no"):
            return has_yes
        matches = re.finditer(re.escape(claim.text.strip()), context, re.IGNORECASE)
        return (claim.start or 0) >= 0 and any(not splits_cased_word(context, *match.span()) for match in matches)

    records = list(records)
    places: dict[bool, list[str]] = {True: [], False: []}
    for number in marked:
        record = records[number]
        if claims := [claim for claim in record.answers if not claim.text or _letters(claim.text) not in _PLACEHOLDERS]:
            is_kept = any(is_real(claim, record.context) for claim in claims)
            places[is_kept].append(record.where)
            records[number] = replace(record, marked_impossible=not is_kept)
    outcomes = {True: "The answer counts, as in SQuAD's scorer", False: "It is not in the context, so the mark counts"}
    for is_kept, where in places.items():
        if where:
            fault = f"is_impossible marks {count_of(len(where), 'question')} with an answer: {', '.join(where[:5])}"
            if strict:
                raise Malformed(f"{fault}. Remove the mark or the answer, or drop --strict.")
            log.warning("%s: %s%s. %s", name, fault, " and more" * (len(where) > 5), outcomes[is_kept])
    return records


def _short_text(claim: Claim) -> str:
    return re.sub(r"[\s.]", "", claim.text[:20].lower())


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()
