"""Lists the parts of a card that the job wrote, by their hashes, in a comment. The rest is the user's."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from squad_job.runs.card.head import INDEX, dicts_in, items_of, results_in

_COMMENT = "<!-- squad_job replaces only what it wrote. Lines: {}; metadata: {}; scores: {} -->\n"
_FOUND = re.compile(re.escape(_COMMENT[:-1]).replace(r"\{\}", "([0-9a-f ]*)") + "\n?")
_TIMING = re.compile(r"^( {4}\w*(?:second|runtime)s?): [\d.e+-]+$")


@dataclass(frozen=True)
class Line:
    """A line that is not blank."""

    text: str
    gap: int  # the blank lines before it
    hash: str
    # Set during a merge:
    is_users: bool = False
    is_new: bool = False
    is_dropped: bool = False


@dataclass(frozen=True)
class Stamp:
    lines: list[str]
    metadata: list[str]
    scores: list[str]  # of the model-index

    @classmethod
    def of(cls, metadata: dict[str, Any], text: str) -> "Stamp":
        items = [hash_of(key, item) for key, value in metadata.items() if key != INDEX for item in items_of(key, value)]
        scores = [hash_of(model["name"]) for model in metadata.get(INDEX, ())]
        scores += [each for result in results_in(metadata) for each in (hash_of(result), *part_hashes(result))]
        return cls([line.hash for line in lines_of(text)], items, scores)

    @classmethod
    def taken_from(cls, text: str) -> tuple["Stamp | None", str]:
        """Returns the stamp, if there is one, and the text without it."""
        found = _FOUND.search(text)
        return (cls(*(group.split() for group in found.groups())), _FOUND.sub("", text)) if found else (None, text)

    @property
    def comment(self) -> str:
        return _COMMENT.format(*map(" ".join, (self.lines, self.metadata, self.scores)))


def lines_of(text: str) -> list[Line]:
    """Splits a text into hashed lines. Timings are not hashed, so runs that differ only in speed get one stamp."""
    lines, gap = [], 0
    for line in text.split("\n"):
        if line.strip():
            lines.append(Line(line, gap, hash_of(_TIMING.sub(r"\1", line.rstrip()))))
        gap = 0 if line.strip() else gap + 1
    return lines


def part_hashes(result: dict[str, Any]) -> list[str]:
    """Returns the hashes by which an edited copy of a result is still known."""
    return list(map(hash_of, (result.get("dataset"), *dicts_in(result.get("metrics")))))


def hash_of(*values: Any) -> str:
    return hashlib.sha256(ascii(list(map(_canonical, values))).encode()).hexdigest()[:8]


def _canonical(value: Any) -> Any:
    """Normalises a value, so that its hash survives an editor that reorders keys or writes 20.0 as 20."""
    if isinstance(value, dict):
        return sorted((str(key), _canonical(each)) for key, each in value.items())
    if isinstance(value, list):
        return list(map(_canonical, value))
    return str(float(value) if type(value) is int else value)
