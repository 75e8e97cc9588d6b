"""Resolves the questions that a file marks as unanswerable and also gives an answer."""

import logging
import re
from dataclasses import replace

from squad_job.data.markers import is_placeholder
from squad_job.data.reading.offset_units import stands_in
from squad_job.data.rows.records import Claim, Malformed, Record

log = logging.getLogger(__name__)


def without_contradictions(name: str, records: list[Record], *, strict: bool) -> list[Record]:
    """Keeps the answer, as SQuAD's scorer does, if it is in the context or the file's answers are yes and no.

    Any other text there, such as "not stated", only repeats the mark.
    """
    marked = [number for number, record in enumerate(records) if record.marked_impossible and record.answers]
    if not marked:
        return records
    has_yes = any(_word(claim) == "yes" for record in records for claim in record.answers)

    def is_real(claim: Claim, context: str) -> bool:
        if _word(claim) in ("yes", "no"):
            return has_yes
        return (claim.start or 0) >= 0 and (not claim.text or stands_in(claim.text.strip(), context))

    records = list(records)
    places: dict[bool, list[str]] = {True: [], False: []}
    for number in marked:
        record = records[number]
        if claims := [claim for claim in record.answers if not (claim.text and is_placeholder(claim.text))]:
            is_kept = any(is_real(claim, record.context) for claim in claims)
            places[is_kept].append(record.where)
            records[number] = replace(record, marked_impossible=not is_kept)
    outcomes = {True: "The answer counts, as in SQuAD's scorer", False: "It is not in the context, so the mark counts"}
    for is_kept, where in places.items():
        if where:
            fault = f"{len(where)} questions are marked is_impossible and also have an answer: {', '.join(where[:5])}"
            if strict:
                raise Malformed(f"{fault}. Remove the mark or the answer, or drop --strict.")
            log.warning("%s: %s%s. %s", name, fault, " and more" * (len(where) > 5), outcomes[is_kept])
    return records


def _word(claim: Claim) -> str:
    return re.sub(r"[\s.]", "", claim.text[:20].lower())
