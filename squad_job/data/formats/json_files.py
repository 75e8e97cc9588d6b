"""SQuAD's and MRQA's nested layouts, and rows of questions, as JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from squad_job.data.formats.base import Format
from squad_job.data.rows.answers import claims_of, text_of
from squad_job.data.rows.columns import header_likeness, is_marked, parse_rows
from squad_job.data.rows.records import Claim, Columns, Malformed, Parsed, Record, Row
from squad_job.errors import clipped

MAX_DEPTH = 64
_TOO_DEEP = f"it nests more than the limit of {MAX_DEPTH} levels deep. Check that it is a file of questions."
# Numbers with a fraction stay as they were written: the answer 1.50 is not 1.5.
_DECODER = json.JSONDecoder(parse_float=str, strict=False)
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def looks_like_json(text: str) -> bool:
    """Also after a comment or a Markdown fence, so that the error is about that and not about a table."""
    return bool(re.match(r"""[\s\ufeff]*((#|//|```).*\n\s*)?(\{\s*(["'}]|$)|\[\s*([\[{\]]|$))""", text[:4096]))


def parse_json(text: str, columns: Columns, with_answers: bool) -> Parsed:
    documents = list(_documents(text))
    _require_shallow([document for _, document in documents])
    one_a_line = len(documents) > 1 or not _holds_many(documents[0][1], columns)
    if one_a_line:
        items = [(f"line {line}", document) for line, document in documents]
    else:
        items = [(f"record {number}", item) for number, item in enumerate(_items_in(documents[0][1], columns), 1)]
    for where, item in items:
        if not isinstance(item, dict):
            raise Malformed(f"{where} is not an object. Each record must map column names to values.")

    if any(key in item for _, item in items[:2] for key in ("paragraphs", "qas")):
        is_mrqa = "header" in items[0][1] or (one_a_line and "qas" in items[0][1])
        nested = (item for item in items if item[1].keys() != {"header"})
        return Parsed("mrqa" if is_mrqa else "squad", _nested_records(nested, with_answers))
    names = list(dict.fromkeys(name for _, item in items for name in item))
    if not names:
        return Parsed("json", [])
    return parse_rows("jsonl" if one_a_line else "json", names, items, columns, with_answers)


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line that it begins on."""
    position = counted = 0
    line = 1
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            document, position = _DECODER.raw_decode(text, position)
        except RecursionError:
            raise Malformed(_TOO_DEEP) from None
        except ValueError as error:
            raise Malformed(
                f"it is not valid JSON ({error}). Mend it there, or copy it again if it was cut short."
            ) from None
        yield line, document


def _require_shallow(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        children = (value.values() if type(value) is dict else value for value in level if type(value) in (dict, list))
        level = [child for group in children for child in group if type(child) in (dict, list)]
    if level:
        raise Malformed(_TOO_DEEP)


def _holds_many(document: Any, columns: Columns) -> bool:
    return _items_in(document, columns) != [document]


def _items_in(document: Any, columns: Columns) -> list[Any]:
    """A list; a list under a key such as "data"; or a table stored by columns, as pandas and `datasets` do."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if header_likeness(list(document), columns)[0]:
        if all(isinstance(column, dict) for column in document.values()):
            rows: dict[str, dict[str, Any]] = {}
            for name, column in document.items():
                for label, cell in column.items():
                    rows.setdefault(label, {})[name] = cell
            return list(rows.values())
        if all(isinstance(column, list) for column in document.values()):
            if len({len(column) for column in document.values()}) > 1:
                raise Malformed("its columns differ in length. Give each question one value in every column.")
            return [dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)]
        return [document]
    if isinstance(article := document.get("data"), dict) and article.keys() & {"paragraphs", "qas"}:
        return [article]
    lists = [key for key in ("data", "rows", "examples", "records", "items") if isinstance(document.get(key), list)]
    return document[lists[0]] if lists else [document]


def _nested_records(items: Iterator[Row], with_answers: bool) -> Iterator[Record]:
    for where, item in items:
        paragraphs = [item] if "qas" in item else _objects(item, "paragraphs", where)
        for number, paragraph in enumerate(paragraphs, 1):
            place = where if paragraph is item else f"{where}, paragraph {number}"
            for qa in _objects(paragraph, "qas", place):
                yield _question(qa, paragraph.get("context"), place, with_answers)


def _objects(parent: Any, key: str, where: str) -> list[dict[str, Any]]:
    children = [parent[key]] if isinstance(parent.get(key), dict) else parent.get(key)
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise Malformed(f"{where}: '{key}' is missing, or is not a list of objects as in SQuAD's layout.")
    return children


def _question(qa: dict[str, Any], context: Any, where: str, with_answers: bool) -> Record:
    # MRQA's scorer goes by `qid`, and some of its files keep the source's `id` beside it.
    question_id = qa.get("qid", qa.get("id"))
    where = where if question_id is None else f"id {clipped(str(question_id))}"
    try:
        context = text_of(context)
        answers = claims_of(qa.get("answers", qa.get("answer")), None, context) if with_answers else ()
        question, marked = text_of(qa.get("question")), is_marked(qa.get("is_impossible"))
        record = Record(where, text_of(question_id) or None, question, context, answers, marked)
        if with_answers and qa.get("detected_answers"):
            return replace(record, answers=_detected(qa, context), aliases=tuple(answer.text for answer in answers))
        return record
    except Malformed as fault:
        raise Malformed(f"{where}: {fault}") from None


def _detected(qa: dict[str, Any], context: str) -> tuple[Claim, ...]:
    """MRQA's spans include their last character, and may differ from their text by an article or letter case."""
    spans = []
    try:
        for answer in qa["detected_answers"]:
            start, last = answer["char_spans"][0]
            text, claimed = context[start : last + 1], text_of(answer["text"])
            agrees = set(re.findall(r"\w", text.casefold())) <= set(claimed.casefold()) and text.strip()
            spans.append(Claim(text if agrees else claimed, start))
    except (KeyError, IndexError, TypeError, ValueError):
        raise Malformed("'detected_answers' must list a text and its char_spans for each answer.") from None
    return tuple(spans)


FORMAT = Format(parse_json, matches_text=looks_like_json)
