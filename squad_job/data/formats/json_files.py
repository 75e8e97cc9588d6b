"""Parses JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from squad_job.data.formats.base import Format
from squad_job.data.rows.cells import is_keyed_by_id
from squad_job.data.rows.columns import parse_rows
from squad_job.data.rows.names import candidates, header_likeness, matching_paths
from squad_job.data.rows.records import Columns, Malformed, Parsed, Table

MAX_DEPTH = 64
_TOO_DEEP = f"it nests more than the limit of {MAX_DEPTH} levels deep. Check that it is a file of questions."
# Numbers with a fraction stay as they were written: the answer 1.50 is not 1.5.
_DECODER = json.JSONDecoder(parse_float=str, strict=False)
_SPACE = re.compile(r"[\s\ufeff\x1a]*")


def looks_like_json(text: str) -> bool:
    """Tells whether the text starts as JSON, even after a comment or Markdown fence, so its error is about JSON."""
    return bool(re.match(r"""[\s\ufeff]*((#|//|```).*\n\s*)?(\{\s*(["'}]|$)|\[\s*([\[{\]]|$))""", text[:4096]))


def parse_json(text: str, columns: Columns, with_answers: bool) -> Parsed:
    documents = list(_documents(text))
    _require_shallow([document for _, document in documents])
    records = _items_in(documents[0][1], columns) if len(documents) == 1 else []
    if one_a_line := len(documents) > 1 or records == [documents[0][1]]:
        items = [(f"line {line}", document) for line, document in documents]
    else:
        items = [(f"record {number}", item) for number, item in enumerate(records, 1)]
    for where, item in items:
        if not isinstance(item, dict):
            raise Malformed(f"{where} is not an object. Each record must map column names to values.")

    has_header = bool(items) and "header" in items[0][1]
    items = [(where, item) for where, item in items if item.keys() != {"header"}]
    names = list(dict.fromkeys(name for _, item in items for name in item))
    if not names:
        return Parsed("json")
    first = [item for _, item in items[:2]]
    if not any(_is_squads_layout(item, columns) for item in first):
        return parse_rows("jsonl" if one_a_line else "json", names, items, columns, with_answers)

    # A flag that names none of the file's keys is set aside, as it may be meant for a table in the same run.
    table = Table(names, items, columns, sample=[item for _, item in items])
    unmatched = {role: name for role, name in columns.by_role.items() if not matching_paths(role, table)}
    unnamed: dict[str, Any] = dict.fromkeys(unmatched)
    columns = replace(columns, **unnamed)
    is_mrqa = has_header or (one_a_line and "qas" in first[0])
    parsed = parse_rows("mrqa" if is_mrqa else "squad", names, items, columns, with_answers)
    for role, name in unmatched.items():
        parsed.warnings.append(f"it has no {name!r} for --{role}_column, so the usual key is read")
    return parsed


def _is_squads_layout(item: dict[str, Any], columns: Columns) -> bool:
    return "qas" in item or ("paragraphs" in item and not header_likeness(list(item), columns)[0])


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value, with the line that it begins on."""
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
                f"it is not valid JSON ({error}). Fix it there, or copy it again if it was cut short."
            ) from None
        yield line, document


def _require_shallow(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        children = (value.values() if type(value) is dict else value for value in level if type(value) in (dict, list))
        level = [child for group in children for child in group if type(child) in (dict, list)]
    if level:
        raise Malformed(_TOO_DEEP)


def _items_in(document: Any, columns: Columns) -> list[Any]:
    """Gives the records of a list, which may be under a key such as "data", keyed by id, or stored by column."""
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
    if is_keyed_by_id(document):
        return [
            item if candidates("id", list(item), columns) else {"id": key, **item} for key, item in document.items()
        ]
    lists = [key for key in ("data", "rows", "examples", "records", "items") if isinstance(document.get(key), list)]
    return document[lists[0]] if lists else [document]


FORMAT = Format(parse_json, matches_text=looks_like_json)
