"""Reads a context that is a list of tokens, with a B, I or O label for each."""

import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from squad_job.data.rows.cells import structure_in, text_of
from squad_job.data.rows.records import Claim, Malformed

# E and L end a span, and S and U are spans of one token.
_TAG = re.compile(r"O|[BIELSU]([-_].+)?")


def tokens_in(cell: Any) -> list[Any] | None:
    """Gives the flat list that a cell is, or is a print-out of."""
    cell = structure_in(cell)
    return cell if isinstance(cell, list) and not any(isinstance(item, list | dict) for item in cell) else None


def joined(tokens: list[Any]) -> str:
    return " ".join(map(text_of, tokens))


def tag_lists_in(cells: Iterable[Any]) -> list[list[str]]:
    lists = filter(None, map(tokens_in, cells))
    return [tags for tags in lists if all(isinstance(tag, str) and _TAG.fullmatch(tag) for tag in tags)]


def tagged_spans(tokens: list[Any], tags: list[str]) -> tuple[Claim, ...]:
    """Turns the tags into answers, with offsets into the tokens joined by spaces."""
    if len(tags) != len(tokens):
        raise Malformed(f"there are {len(tags):,} labels for {len(tokens):,} tokens. Give one for each token.")
    spans: list[list[int]] = []
    for number, (before, tag) in enumerate(zip(["O", *tags], tags, strict=False)):
        if tag[0] in "IEL" and before[0] in "BI":
            spans[-1][1] = number + 1
        elif tag != "O":
            spans.append([number, number + 1])
    starts = [0, *accumulate(len(text_of(token)) + 1 for token in tokens)]
    claims = (Claim(joined(tokens[first:beyond]), starts[first]) for first, beyond in spans)
    return tuple(claim for claim in claims if claim.text.strip())
