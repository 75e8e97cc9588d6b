"""Reads and writes a card's front matter, and the stamp that tells the job's text from the user's."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import yaml

INDEX = "model-index"
LIST_KEYS = ("language", "tags", "datasets")  # merged item by item
_FRONT_MATTER = re.compile(r"\A\ufeff?\s*---[ \t]*\r?\n(.*?\n)---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_COMMENT = "<!-- squad_job replaces only what it wrote. Lines: {}; metadata: {}; scores: {} -->\n"
_FOUND = re.compile(re.escape(_COMMENT[:-1]).replace(r"\{\}", "([0-9a-f ]*)") + "\n?")
_TIMING = re.compile(r"^( {4}\w*(?:second|runtime)s?): [\d.e+-]+$")


class _HubLoader(yaml.SafeLoader):
    """Reads `no`, the code for Norwegian, as text. The Hub follows YAML 1.2, which has only `true` and `false`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if not resolver[0].endswith(":bool") or first in "tTfF"]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """Returns a card's metadata and its text. Front matter that cannot be parsed counts as text."""
    head = _FRONT_MATTER.match(card)
    try:
        metadata = yaml.load(head[1], _HubLoader) if head else None
    except (yaml.YAMLError, ValueError):
        metadata = None
    if not (head and isinstance(metadata, dict)):
        return {}, card
    if isinstance(languages := metadata.get("language"), list):  # Release 1.1.0 wrote `no` as `false`.
        metadata["language"] = ["no" if each is False else each for each in languages]
    return metadata, card[head.end() :]


def joined_card(metadata: dict[str, Any], text: str, earlier: str = "") -> str:
    """Joins metadata and text. It keeps the `earlier` card's YAML comments, and the layout of its unchanged keys."""
    if not metadata:
        return text
    head = _FRONT_MATTER.match(earlier)
    edited = f"---\n{_edited(head[1], metadata)}---\n{text}" if head and split_card(earlier)[0] else ""
    # Keys that share a line or an alias cannot be replaced one by one.
    return edited if split_card(edited)[0] == metadata else f"---\n{dumped(metadata)}---\n{text}"


def dumped(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=120)


def items_of(key: str, value: Any) -> list[Any]:
    return value if key in LIST_KEYS and isinstance(value, list) else [value]


def results_in(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the results in the model-index, which a user may have written in any shape."""
    return [result for model in dicts_in(metadata.get(INDEX)) for result in dicts_in(model.get("results"))]


def dicts_in(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _edited(head: str, metadata: dict[str, Any]) -> str:
    """Rewrites the YAML `head` to hold `metadata`. Comments stay, and so does the text of each unchanged key."""
    before, mapping = yaml.load(head, _HubLoader), yaml.compose(head, _HubLoader)
    assert mapping
    starts = [key.start_mark.index for key, _ in mapping.value]
    outside_values = list(head)
    for token in yaml.scan(head, _HubLoader):
        span = slice(token.start_mark.index, token.end_mark.index)
        outside_values[span] = " " * (span.stop - span.start)
    parts = [head[: starts[0]]]
    for key, start, end in zip(before, starts, [*starts[1:], None], strict=False):
        if key in metadata and metadata[key] == before[key]:
            parts.append(head[start:end])
        else:
            parts += [dumped({key: metadata[key]})] if key in metadata else []
            parts += re.findall(r"#.*\n", "".join(outside_values[start:end]))
    return "".join([*parts, *(dumped({key: value}) for key, value in metadata.items() if key not in before)])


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
        """Hashes each line, metadata item and score that the job wrote, so that a user's edits can be told apart."""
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
    """Hashes a model-index result's dataset and each of its metrics, so that a partly edited copy is recognised."""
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
