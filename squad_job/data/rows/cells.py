"""Reads one cell as a text, a list or an object, however the file stores or prints it."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from squad_job.data.rows.records import Malformed

ANSWER_FORMS = "Give a text, {text, answer_start}, {start, end}, or a list of those."
_SPLITS = {"train", "validation", "dev", "test"}
_NUMPY_WRAPPER = re.compile(r"array|list|str_|u?int\d+|float\d+")
_LITERAL = r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|-?\d[\d.]*"""
_AFTER_LITERAL = r"""\s+(?=['"]|-?\d)"""
_AFTER_BRACKET = r"(?<=[\])}])\s+(?=[\[{]|array\(|list\()"
_LITERAL_OR_GAP = re.compile(f"({_LITERAL})({_AFTER_LITERAL})?|({_AFTER_BRACKET})", re.DOTALL)
_PRINTED = re.compile(r"""(array\(|[\[{\s])+["'\]]""")


class Unreadable(str):
    """Stands for a cell whose text is unknown. Its value says why, and is an error only if the cell is used."""

    readings: Sequence[str] = ()  # The texts that it may show. If it is an answer, its context can tell which.


def text_of(value: Any) -> str:
    """Gives a cell as text. A missing value is empty, and a number is as the file wrote it."""
    if type(value) is str:
        return value
    if isinstance(value, Unreadable):
        raise Malformed(value)
    if isinstance(value, list | dict):
        raise Malformed(
            f"there is a {'list' if isinstance(value, list) else 'mapping'} where a text should be. Give a text, or "
            "name the key that holds it, as in --id_column meta.id."
        )
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None or value != value else str(value)


def is_blank(value: Any) -> bool:
    return not isinstance(value, list | dict | Unreadable) and not text_of(value).strip()


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def offset_of(value: Any) -> int | None:
    text = text_of(value).strip()
    if text.lower() in ("", "none", "null", "nan", "na", "n/a", "#n/a", "-"):
        return None
    # A spreadsheet may show 1204 as 1.2E+03, 1,204 or 1204.0. A misread offset is repaired like any other wrong one.
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        return round(float(text))
    number = re.fullmatch(r"\+?(-?\d{1,12})(?:[.,]0{0,2})?", re.sub(r"(?<=\d)[,.'\s](?=\d{3}(\D|$))", "", text))
    if not number:
        raise Malformed(f"the answer's start is {text[:40]!r}. Give a character offset, or leave it empty.")
    return int(number[1])


def structure_in(cell: Any) -> Any:
    """Parses a cell that is clearly a printed list or dict. Unlike `unprinted`, it leaves a broken one as text."""
    if isinstance(cell, str) and _PRINTED.match(cell) and cell.endswith(("]", "}", ")")):
        with suppress(Malformed):
            return unprinted(cell)
    return cell


def is_keyed_by_id(value: Any) -> bool:
    """Tells {"a1": {...}, "a2": {...}}, which stands for a list of like objects, from one object."""
    if not (isinstance(value, dict) and value) or value.keys() & _SPLITS:
        return False
    if not all(isinstance(item, dict) for item in value.values()):
        return False
    if len(value) == 1:
        return any(letter.isdigit() for letter in str(next(iter(value))))
    return bool(set.intersection(*map(set, value.values())))


def items_in(value: Any) -> list[Any] | None:
    """Gives the items of a list, of objects keyed by id, or of a list that is stored by column. Otherwise None."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if is_keyed_by_id(value):
        return list(value.values())
    columns = [None if is_keyed_by_id(column) else items_in(column) for column in value.values()]
    if None in columns or len({len(column or ()) for column in columns}) != 1:
        return None
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def objects_in(values: Sequence[Any], most: int) -> list[dict[str, Any]]:
    """Collects the first objects in these cells, looking through lists."""
    objects: list[dict[str, Any]] = []
    for value in map(structure_in, values):
        if len(objects) >= most:
            break
        if isinstance(value, dict):
            objects += value.values() if is_keyed_by_id(value) else [value]
        elif isinstance(value, list):
            objects += objects_in([item for item in value[:most] if isinstance(item, list | dict)], most - len(objects))
    return objects[:most]


def unprinted(text: Any, context: str = "") -> Any:
    """Parses a list or dict printed as JSON, Python or numpy. Other cells, and text found in `context`, stay as is."""
    if not isinstance(text, str):
        return text
    printed = text.strip()
    if printed in ("[]", "{}"):
        return []
    if not printed.startswith(("[", "{", "array(")) or printed in context:
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(printed, parse_float=str)
    try:
        source = _with_commas(printed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about unknown escapes
            return _value_of(ast.parse(source, mode="eval").body, source.encode().splitlines())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if re.match(r"""[\[{\s]+["']|array\(\[""", printed):
            raise Malformed(
                f"the answer {printed[:60]!r} is not a plain list or dict, or is cut short. {ANSWER_FORMS}"
            ) from None
        return text


def _with_commas(printed: str) -> str:
    """Adds the commas that numpy leaves out. Python would read its ['a' 'b'] as ['ab']."""
    return _LITERAL_OR_GAP.sub(lambda found: (found[1] or "") + ("," if found[2] or found[3] else ""), printed)


def _value_of(node: ast.expr | None, lines: list[bytes]) -> Any:
    """Converts a syntax tree of literals to its value. Nothing is evaluated."""
    match node:
        case ast.Constant(value=str() | None as value):
            return value
        case ast.Constant(value=int() as value) if node.end_col_offset == node.col_offset + len(str(value)):
            return value
        case ast.Constant(value=int() | float()) | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
        case ast.Name(id="nan"):
            return None
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value_of(item, lines) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_value_of(key, lines): _value_of(item, lines) for key, item in zip(keys, values, strict=True)}
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [inner]) if _NUMPY_WRAPPER.fullmatch(name):
            return _value_of(inner, lines)
    raise ValueError
