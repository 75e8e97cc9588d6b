"""The many ways in which a file gives a question's answers."""

import ast
import json
import re
import warnings
from itertools import zip_longest
from typing import Any

from squad_job.data.rows.records import Claim, Malformed
from squad_job.errors import clipped

_FORMS = "Give a text, {text, answer_start}, {start, end}, or a list of those."
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|-?\d[\d.]*""", re.DOTALL)
_NUMPY_WRAPPER = re.compile(r"array|str_|u?int\d+|float\d+")
_START_KEYS = ("answer_start", "answer_starts", "start")
_EDGE_KEYS = (("start", "end"), ("answer_start", "answer_end"), ("start_offset", "end_offset"))


def text_of(value: Any) -> str:
    """A cell as text. A missing value is empty, and a number is as the file wrote it."""
    if type(value) is str:
        return value
    if isinstance(value, list | dict):
        raise Malformed(f"there is a {'list' if isinstance(value, list) else 'mapping'} where a text should be.")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None or value != value else str(value)


def claims_of(answers: Any, starts: Any, context: str) -> tuple[Claim, ...]:
    """`starts` is the value of a separate column of offsets, if there is one."""
    if type(answers) is list and all(map(_is_plain, answers)):  # A large file's answers, at a fifth of the cost.
        return tuple([Claim(answer["text"], answer["answer_start"]) for answer in answers])
    if isinstance(answers, str):
        answers = unprinted(answers, context)
    if isinstance(answers, dict):
        edges = next(([answers[key] for key in keys] for keys in _EDGE_KEYS if answers.keys() >= set(keys)), None)
        if edges and answers.get("text") in (None, ""):
            return _between(*edges)
        if "text" not in answers and answers:
            keys = clipped(", ".join(map(str, answers)), 200)
            raise Malformed(f"the answer has the keys {keys}, but no 'text'. {_FORMS}")
        starts = next((answers[key] for key in _START_KEYS if key in answers), starts)
        answers = answers.get("text")
    elif isinstance(starts, str):
        starts = unprinted(starts, "")
    answers, starts = _as_list(answers), _as_list(starts)

    spans: list[Claim] = []
    for answer, start in zip_longest(answers, starts[: len(answers)]):
        if isinstance(answer, dict):
            spans += claims_of(answer, start, context)
        elif isinstance(answer, list) and [type(part) for part in answer] == [int, int, str]:  # doccano's, spaCy's
            spans += _between(*answer[:2])
        elif (text := text_of(answer)).strip():
            spans.append(Claim(text, _offset(start)))
    return tuple(spans)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _between(starts: Any, ends: Any) -> tuple[Claim, ...]:
    pairs = zip_longest(_as_list(starts), _as_list(ends))
    claims = [Claim("", _offset(start), _offset(end)) for start, end in pairs]
    if any((claim.start is None) != (claim.end is None) for claim in claims):
        raise Malformed("a span with no text lacks its start or its end. Give both.")
    # Some files write "no answer" as a start of -1, or as 0 to 0.
    return tuple(claim for claim in claims if claim.start not in (-1, claim.end))


def _is_plain(answer: Any) -> bool:
    """As SQuAD's are."""
    if type(answer) is not dict:
        return False
    text, start = answer.get("text"), answer.get("answer_start")
    return type(text) is str and bool(text.strip()) and type(start) is int and 0 <= start < 10**12


def _offset(value: Any) -> int | None:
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


def unprinted(text: str, context: str) -> Any:
    """The list or dict that `text` is a print-out of. An answer such as [1] that stands in the context stays text."""
    printed = text.strip()
    if printed in ("[]", "{}"):
        return []
    if not printed.startswith(("[", "{", "array(")) or printed in context:
        return text
    try:
        return json.loads(printed, parse_float=str)
    except (ValueError, RecursionError):
        pass
    try:
        source = _with_commas(printed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about unknown escapes
            return _value_of(ast.parse(source, mode="eval").body, source.encode().splitlines())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if re.match(r"""[\[{\s]+["']|array\(\[""", printed):
            raise Malformed(
                f"the answer {printed[:60]!r} is not a plain list or dict, or is cut short. {_FORMS}"
            ) from None
        return text


def _with_commas(printed: str) -> str:
    """numpy prints ['a' 'b'], which Python would read as ['ab']."""
    pieces, end = [], 0
    for literal in _LITERAL.finditer(printed):
        gap = printed[end : literal.start()]
        pieces += ["," if end and gap.isspace() else gap, literal[0]]
        end = literal.end()
    return "".join(pieces) + printed[end:]


def _value_of(node: ast.expr | None, lines: list[bytes]) -> Any:
    """Reads the syntax tree. Nothing is evaluated."""
    match node:
        case ast.Constant(value=str() | None as value):
            return value
        case ast.Constant(value=int() | float()) | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
        case ast.Name(id="nan"):
            return None
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value_of(item, lines) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_value_of(key, lines): _value_of(item, lines) for key, item in zip(keys, values, strict=True)}
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[inner]) if _NUMPY_WRAPPER.fullmatch(
            name
        ):
            return _value_of(inner, lines)
    raise ValueError
