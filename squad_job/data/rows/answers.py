"""Reads an answer's cell: a text, offsets, or any nesting of lists and objects that holds those."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from squad_job.data.rows.cells import (
    ANSWER_FORMS,
    Unreadable,
    as_list,
    is_keyed_by_id,
    items_in,
    objects_in,
    offset_of,
    text_of,
    unprinted,
)
from squad_job.data.rows.names import USUAL_NAMES, plain
from squad_job.data.rows.records import Claim, KeyPath, Malformed, StatedUnit
from squad_job.data.rows.statuses import is_finished, status_keys, truth_of
from squad_job.data.rows.texts import Context
from squad_job.errors import clipped

# Where an object keeps its answer, the likeliest first. The first that holds any is read.
_ANSWER_KEYS = [
    *("text", "texts", "inputtext", "answertext", "spantext", "string", "value", "answers", "answer", "spans"),
    *("shortanswers", "minimalanswer", "sourceranswers", "extractivespans", "freeformanswer", "number"),
]
_NO_ANSWER_KEYS = {name for tier in USUAL_NAMES["impossible"] for name in tier}
_YES_OR_NO = {"yes": "yes", "true": "yes", "1": "yes", "no": "no", "false": "no", "0": "no"}
_NO_ANSWER = Claim("[no answer]")  # a marker, so that it counts as one labeller's vote
_RANGES = re.compile(r"(\d+:\d+|None)([,|](\d+:\d+|None))*")

# The keys that hold offsets, and their unit, are recognised by the words in their names.
_STARTS, _ENDS = {"start", "begin", "beginning"}, {"end", "stop"}
_PLACES = {"position", "pos", "index", "idx", "location", "offset"}
# A name with any other word, such as `start_date` or `html_answer_start`, is about something else.
_NEUTRAL = {"answer", "ans", "gold", "short", "minimal", "plaintext", "text", "span", "char", "character"}
_UNITS: dict[str, StatedUnit] = {"token": "tokens", "tok": "tokens", "word": "tokens", "byte": "bytes"}
_USUAL_STARTS = ("answer_start", "answer_starts", "start")


def plain_claims(answers: Any) -> tuple[Claim, ...] | None:
    """Reads a list of {"text", "answer_start"}, five times faster than `AnswerReader`. Any other form gives None."""
    if type(answers) is list and answers and all(map(_is_squad_answer, answers)):
        return tuple([Claim(answer["text"], answer["answer_start"]) for answer in answers])
    return None


def _is_squad_answer(answer: Any) -> bool:
    if type(answer) is not dict or len(answer) != 2:
        return False
    text, start = answer.get("text"), answer.get("answer_start")
    return type(text) is str and bool(text.strip()) and type(start) is int and 0 <= start < 10**12


@dataclass
class AnswerReader:
    """Reads one question's answers, and collects the statuses that it meets among them."""

    context: Context
    finished: list[bool] = field(default_factory=list)  # for each answer that has a status

    def read(self, cell: Any, path: KeyPath, starts: Any = None) -> list[Claim]:
        """Reads the answers in a cell of the column `path[0]`. `starts` is the row's cell of start offsets, if any."""
        if isinstance(cell, Unreadable):  # Such as an Excel date: take the rendering that the context has.
            found = (text for text in cell.readings if re.search(rf"(?<!\d){re.escape(text)}(?!\d)", self.context.text))
            cell = next(found, cell)
        else:
            cell = unprinted(cell, self.context.text)
        return self._read_value(cell, path[0], path[1:], unprinted(starts))

    def _read_value(self, value: Any, name: str, keys: KeyPath, starts: Any = None) -> list[Claim]:
        """Reads the answers in a text, list or dict found under `name`. `keys` is the user's path further into it."""
        if isinstance(value, dict):
            return self._read_object(value, name, keys, starts)
        if isinstance(value, list):
            if _is_two_ints(value) and _names_a_range(name):
                return self._from_offsets(value[0], value[1], _unit_in(name))
            claims = []
            for item, start in zip_longest(value, as_list(starts)[: len(value)]):
                if isinstance(item, list) and _is_two_ints(item[:2]) and len(item) <= 3:  # doccano's and spaCy's
                    claims += self._from_offsets(item[0], item[1], _unit_in(name))
                else:
                    claims += self._read_value(item, name, keys, start)
            return claims
        if not (text := text_of(value)).strip():
            return []
        if "range" in words_in(name) and _RANGES.fullmatch(text):
            starts, ends = re.findall(r"(\d+):", text), re.findall(r":(\d+)", text)
            return self._from_offsets(starts, ends, _unit_in(name)) + [_NO_ANSWER] * text.count("None")
        return [Claim(text, offset_of(next(iter(as_list(starts)), None)))]

    def _read_object(self, answer: dict[str, Any], name: str, keys: KeyPath, starts: Any) -> list[Claim]:
        """Reads the answers in a dict, which may be one answer or hold several. A draft or rejected one gives none."""
        statuses = status_keys(answer)
        is_by_column = any(isinstance(answer[key], list) for key in statuses)
        if (is_by_column or (is_keyed_by_id(answer) and not _answer_keys(answer))) and (items := items_in(answer)):
            return self._read_value(items, name, keys)
        if statuses:
            self.finished.append(is_finished(answer, statuses))
            if not self.finished[-1]:
                return []
        by_plain_key = {plain(key): value for key, value in answer.items()}
        claims = self._read_text_or_offsets(answer, keys, starts)
        if claims:
            return claims + self._read_value(by_plain_key.get("aliases"), "aliases", ())
        if others := _non_span_answers(by_plain_key):
            return others
        if claims is None and by_plain_key.keys() - _NO_ANSWER_KEYS - {*map(plain, statuses)}:
            # Lists of answers may be filed under a form's one question, or under each labeller's number.
            is_filed = len(answer) == 1 or all(str(key).isdigit() for key in answer)
            if is_filed and all(isinstance(own, list) and (not own or objects_in(own, 1)) for own in answer.values()):
                return self._read_value(list(answer.values()), name, ())
            raise Malformed(
                f"the answer has the keys {clipped(', '.join(map(str, answer)), 200)}, but no 'text'. Name the right "
                f"key, as in --answer_column {clipped(name, 40)}.KEY. {ANSWER_FORMS}"
            )
        return []

    def _read_text_or_offsets(self, answer: dict[str, Any], keys: KeyPath, starts: Any) -> list[Claim] | None:
        """Reads a dict such as {"text", "answer_start"} or {"start", "end"} as `Claim`s: answers not yet checked.

        `keys` is the user's path to the text, if any. `starts` holds offsets from another column, for a dict with none.
        Returns None if the dict has no key for a text or a span.
        """
        span_keys = offset_keys(tuple(answer), bool(self.context.tokens))  # the names of its start and end keys
        text_keys = list(keys[:1]) or _answer_keys(answer)
        if span_keys and span_keys.end and not keys:
            text_keys = [name for name in text_keys if plain(name) != "value"]  # Beside offsets, that is a class label.
        if span_keys and span_keys.start not in _USUAL_STARTS and answer.get("text"):
            is_numeric = all(re.fullmatch(r"-?\d+(\.0)?", str(start)) for start in as_list(answer[span_keys.start]))
            span_keys = span_keys if is_numeric else None
        for name in text_keys:
            start = answer[span_keys.start] if span_keys else self._guess_start(answer, answer.get(name), starts)
            if claims := self._read_value(answer.get(name), name, keys[1:], start):
                if span_keys and span_keys.unit:  # The keys' names say that the offsets count tokens or bytes.
                    return [claim._replace(unit=claim.unit or span_keys.unit) for claim in claims]
                if span_keys and span_keys.end and name != "text" and isinstance(answer[name], str):
                    return [self._locate_in_evidence(claims[0], offset_of(answer[span_keys.end]))]
                return claims
        if span_keys and span_keys.end and not keys:
            return self._from_offsets(answer[span_keys.start], answer[span_keys.end], span_keys.unit)
        return [] if text_keys else None

    def _guess_start(self, answer: Mapping[str, Any], text: Any, default: Any) -> Any:
        """Returns the value of a key such as `position` or `span` if the context has `text` there, else `default`."""
        for key, value in answer.items() if isinstance(text, str) and text else ():
            while isinstance(value, list) and value:
                value = value[0]
            start = value.get("start") if isinstance(value, dict) else value
            if type(start) is int and names_an_offset(key) and self.context.text.startswith(text, start):
                return start
        return default

    def _locate_in_evidence(self, claim: Claim, end: int | None) -> Claim:
        """Moves an answer's start to where its text is in context[claim.start:end], the evidence span in CoQA."""
        if claim.start == -1 and plain(claim.text) == "unknown":
            return _NO_ANSWER
        if claim.start is None or claim.start < 0 or end is None:
            return claim
        text = re.escape(claim.text.strip())
        found = re.compile(rf"(?<!\w){text}(?!\w)", re.IGNORECASE).search(self.context.text, claim.start, end)
        found = found or re.compile(text).search(self.context.text, claim.start, end)
        return Claim(claim.text.strip(), found.start()) if found else claim

    def _from_offsets(self, starts: Any, ends: Any, unit: StatedUnit) -> list[Claim]:
        """Makes answers with no text yet from start and end offsets, which count `unit`s, or characters if None."""
        unit = unit or ("tokens" if self.context.tokens else None)
        pairs = zip_longest(as_list(starts), as_list(ends))
        claims = [Claim("", offset_of(start), offset_of(end), unit) for start, end in pairs]
        if any((claim.start is None) != (claim.end is None) for claim in claims):
            raise Malformed("a span with no text lacks its start or its end. Give both.")
        # Some files write "no answer" as a start of -1, or as 0 to 0. In tokens, a span may include its end.
        claims = [c for c in claims if c.start not in (None, -1) and (c.start != c.end or unit == "tokens")]
        if claims and self.context.is_joined:
            raise Malformed(
                "its context is a list of passages, so offsets alone cannot place the answer. Give the answer's text, "
                "or the context as one text."
            )
        return claims


def _answer_keys(answer: Mapping[str, Any]) -> list[str]:
    keys = {plain(key): key for key in answer}
    return ["text"] if "text" in answer else [keys[name] for name in _ANSWER_KEYS if name in keys]


def _is_two_ints(value: list[Any]) -> bool:
    return [type(part) for part in value] == [int, int]


def _non_span_answers(answer: Mapping[str, Any]) -> list[Claim]:
    """Reads what an object with no span may say instead: yes or no, a date, or that there is no answer."""
    if "text" in answer:
        return []
    given = as_list(answer.get("yesnoanswer", answer.get("yesno")))
    claims = [Claim(word) for each in given if (word := _YES_OR_NO.get(str(each).lower()))]
    if isinstance(date := answer.get("date"), dict) and (text := " ".join(filter(None, map(text_of, date.values())))):
        claims.append(Claim(text))
    return claims or [_NO_ANSWER for key in _NO_ANSWER_KEYS if truth_of(answer.get(key))][:1]


def detected_claims(detected: Any, context: str) -> tuple[Claim, ...]:
    """Reads MRQA's spans, which include their last character and may differ from their text by an article or case."""
    spans = []
    try:
        for answer in items_in(detected):  # type: ignore[union-attr]
            span = items_in(answer["char_spans"])[0]  # type: ignore[index]
            start, last = map(int, (span["start"], span["end"]) if isinstance(span, dict) else span)
            text, claimed = context[start : last + 1], text_of(answer["text"])
            agrees = set(re.findall(r"\w", text.casefold())) <= set(claimed.casefold()) and text.strip()
            spans.append(Claim(text if agrees else claimed, start))
    except (KeyError, IndexError, TypeError, ValueError):
        raise Malformed("'detected_answers' must list a text and its char_spans for each answer.") from None
    return tuple(spans)


class OffsetKeys(NamedTuple):
    start: str
    end: str | None
    unit: StatedUnit


@lru_cache(maxsize=1 << 12)
def words_in(name: str) -> frozenset[str]:
    """Splits snake_case and camelCase into words, in the singular."""
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[^\W_a-z]+", str(name)))
    return frozenset(word if word in ("pos", "ans") else word.removesuffix("s") for word in words)


def _unit_in(name: str) -> StatedUnit:
    return next((unit for word, unit in _UNITS.items() if word in words_in(name)), None)


def names_an_offset(name: str) -> bool:
    """Tells whether the name is that of a start, or of a range that begins with one."""
    return _names_a_range(name) or (bool(words_in(name) & (_STARTS | _PLACES)) and not names_an_end(name))


def names_an_end(name: str) -> bool:
    return bool(words_in(name) & _ENDS)


def _names_a_range(name: str) -> bool:
    return bool(words_in(name) & {"span", "range", "offset"})


@lru_cache(maxsize=1 << 8)
def offset_keys(names: tuple[str, ...], has_tokens: bool) -> OffsetKeys | None:
    """Picks the keys of a span's start and end. Prefers token offsets if `has_tokens`, else characters, then bytes."""
    allowed = {*_STARTS, *_ENDS, *_PLACES, *_NEUTRAL, *_UNITS}
    known = {name: words_in(name) for name in names if words_in(name) <= allowed}
    found = [OffsetKeys("s", "e", None)] if "s" in names and "e" in names else []
    for name, words in known.items():
        if words & _STARTS or ("offset" in words and not words & _ENDS):
            ends = (end for end, its in known.items() if its & _ENDS and its - _ENDS == words - _STARTS)
            found.append(OffsetKeys(name, next(ends, None), _unit_in(name)))
    units = ("tokens", None, "bytes") if has_tokens else (None, "bytes", "tokens")
    starts = (*_USUAL_STARTS, *names)
    return min(found, key=lambda keys: (units.index(keys.unit), starts.index(keys.start)), default=None)
