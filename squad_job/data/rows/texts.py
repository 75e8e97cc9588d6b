"""Makes one text of a context that is given as sentences, paragraphs, objects, or tokens with B, I and O tags."""

import re
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from squad_job.data.rows.cells import items_in, structure_in, text_of
from squad_job.data.rows.names import USUAL_NAMES, listed, plain
from squad_job.data.rows.records import Claim, Malformed

# Where an object keeps its text, the likeliest first.
_TEXT_KEYS = dict.fromkeys(
    ["text", "inputtext", "content", "body", "sentences", "token"]
    + [name for tier in USUAL_NAMES["context"] for name in tier]
)
_TAG = re.compile(r"O|[BIELSU]([-_].+)?")  # E and L end a span, and S and U are spans of one token.


class Context(NamedTuple):
    text: str
    tokens: tuple[str, ...] = ()  # if it was given as a list of them
    is_joined: bool = False  # from several passages or sentences, so that the file's offsets cannot be taken on trust
    tags: list[str] | None = None  # B, I or O for each token


def text_key_of(value: Mapping[str, Any]) -> str | None:
    keys = {plain(key): key for key in value}
    return next((keys[name] for name in _TEXT_KEYS if name in keys), None)


def context_of(value: Any) -> Context:
    """Joins tokens and sentences by spaces, and puts each title and paragraph on a line of its own."""
    parts = _parts(value)
    while isinstance(parts, list) and len(parts) == 1 and isinstance(parts[0], list):
        parts = parts[0]
    if isinstance(parts, str):
        return Context(parts)
    if all(isinstance(part, str) for part in parts) and 4 * sum(" " in part.strip() for part in parts) < len(parts):
        return Context(" ".join(parts), tuple(parts))
    return Context(_joined(parts), is_joined=len(parts) > 1)


def _parts(value: Any, *, with_title: bool = False) -> Any:
    """Reduces a value to texts and lists of them."""
    if isinstance(value, list):
        return [_parts(item, with_title=len(value) > 1) for item in value]
    if not isinstance(value, dict):
        return text_of(value)
    key, title = text_key_of(value), next((value[key] for key in value if plain(key) == "title"), None)
    if (key is None or isinstance(title, list)) and (items := items_in(value)) is not None:
        return _parts(items)
    if key is None:
        raise Malformed(
            f"the context has the keys {listed([str(key) for key in value])}. Name the one that holds its text, as in "
            "--context_column COLUMN.KEY."
        )
    return [_parts(title), [_parts(value[key])]] if title and with_title else _parts(value[key])


def _joined(parts: Any) -> str:
    if isinstance(parts, str):
        return parts
    texts = [text for text in map(_joined, parts) if text]
    if any(isinstance(part, list) for part in parts):
        return "\n".join(texts)
    pairs = zip([" ", *texts], texts, strict=False)
    return "".join(text if before[-1].isspace() or text[0].isspace() else f" {text}" for before, text in pairs)


def tokens_in(cell: Any) -> list[Any] | None:
    """Returns a cell as a flat list, parsing text such as "['a', 'b']". Returns None for any other cell."""
    cell = structure_in(cell)
    return cell if isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell) else None


def tag_lists_in(cells: Iterable[Any]) -> list[list[str]]:
    lists = filter(None, map(tokens_in, cells))
    return [tags for tags in lists if all(isinstance(tag, str) and _TAG.fullmatch(tag) for tag in tags)]


def tagged_spans(tokens: tuple[str, ...], tags: list[str]) -> tuple[Claim, ...]:
    """Turns the tags into answers, with offsets into the tokens joined by spaces."""
    if len(tags) != len(tokens):
        raise Malformed(f"there are {len(tags):,} labels for {len(tokens):,} tokens. Give one for each token.")
    spans: list[list[int]] = []
    for number, (before, tag) in enumerate(zip(["O", *tags], tags, strict=False)):
        if tag[0] in "IEL" and before[0] in "BI":
            spans[-1][1] = number + 1
        elif tag != "O":
            spans.append([number, number + 1])
    starts = [0, *accumulate(len(token) + 1 for token in tokens)]
    claims = (Claim(" ".join(tokens[first:beyond]), starts[first]) for first, beyond in spans)
    return tuple(claim for claim in claims if claim.text.strip())
