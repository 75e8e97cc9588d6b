"""Finds the column that holds the questions, the contexts or the answers, by its name and at any depth."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from squad_job.data.rows.cells import objects_in
from squad_job.data.rows.records import Columns, KeyPath, Malformed, Table
from squad_job.errors import clipped

# For each role, tiers of names. A name in an earlier tier wins; two in one tier are ambiguous.
USUAL_NAMES = {
    "question": [["question"], ["questions", "questiontext", "query"], ["querytext", "q"]],
    "context": [
        ["context"],
        ["contexts", "contexttext", "passage", "paragraph"],
        ["document", "article", "text"],
        ["tokens"],
        ["documenttext", "documentplaintext", "paragraphtext", "passagetext", "story", "storytext", "plot"],
        ["paragraphs", "passages", "documents", "documenttokens"],
    ],
    "answer": [
        ["answers"],
        ["answer"],
        ["answertext", "answerstext", "answertexts"],
        ["answerresponses", "answersresponses", "answerspan", "answerspans", "answersspans", "shortanswers"],
        ["answercharranges", "answertokenranges"],
    ],
    "id": [["id"], ["qid", "questionid", "qasid"], ["uid", "exampleid"]],
    "start": [["answerstart", "answersanswerstart", "answerstarts"], ["startposition", "startchar", "start"]],
    "impossible": [["isimpossible"], ["impossible", "unanswerable", "noanswer"]],
    "answerable": [["answerable"], ["isanswerable"], ["hasanswer"]],
    "further answers": [["additionalanswers"], ["answeraliases"]],
}
_ALL_USUAL_NAMES = {name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier}
# These hold the answers only if they hold objects or spans, as they may also be a class or a count.
_LABEL_NAMES = ("annotations", "annotation", "responses", "spans", "entities", "labels", "label")
_SIGN_OF_A_LABEL = re.compile(r"answer|start|begin|offset|span|status|userid")
_NOT_LABELS = re.compile(r"suggest|predict|plausible|candidate|draft")
_MOST_OBJECTS, _MOST_PATHS, _DEEPEST = 200, 1000, 8  # in the search for a nested key


@lru_cache(maxsize=1 << 16)
def plain(name: str) -> str:
    """Drops case, spaces and punctuation, so that "Answer Text" matches answer_text."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def candidates(role: str, names: Sequence[str], columns: Columns) -> list[str]:
    """Picks the names that match the role's --*_column flag, or else its best tier of usual names."""
    if given := getattr(columns, role, None):
        return [name for name in names if name == given] or [name for name in names if plain(name) == plain(given)]
    taken = {plain(name) for name in columns.by_role.values()}
    tiers = ([name for name in names if plain(name) in tier and plain(name) not in taken] for tier in USUAL_NAMES[role])
    return next(filter(None, tiers), [])


def header_likeness(names: Sequence[str], columns: Columns) -> tuple[bool, int]:
    """Tells whether these cells name a question and a context, and how many columns they name in all."""
    known = _ALL_USUAL_NAMES | {plain(name) for name in columns.by_role.values()}
    names = [name for name in {name[:200] for name in names} if plain(name) in known]
    roles = {role for role in USUAL_NAMES if candidates(role, names, columns)}
    return roles >= {"question", "context"}, len(roles)


def find_column(role: str, table: Table) -> KeyPath | None:
    """Gives the role's shallowest column or nested key. Two that suit equally well are an error."""
    found = matching_paths(role, table)
    if len(found) > 1:
        first, second = (clipped(".".join(path)) for path in found[:2])
        fix = f"Name one with --{role}_column, or rename one" if hasattr(table.columns, role) else "Rename one"
        raise Malformed(f"the columns {first!r} and {second!r} could both be the {role}. {fix}.")
    return found[0] if found else None


def matching_paths(role: str, table: Table) -> list[KeyPath]:
    """Lists the columns or nested keys that could hold `role`, such as "question": by its flag, else by usual names."""
    if found := candidates(role, table.names, table.columns):
        return [(name,) for name in found]
    if given := getattr(table.columns, role, None):
        # A path may begin with keys that have since been opened, as data.paragraphs.context does.
        parts, levels = given.split(".")[-_DEEPEST:], list(_paths_by_depth(table, role))
        matches = (
            [path for path in paths if wanted in {plain("".join(path[first:])) for first in range(len(path))}]
            for wanted in (plain("".join(parts[first:])) for first in range(len(parts)))
            for paths in levels
        )
        return next(filter(None, matches), [])
    if role == "answer" and (labels := _column_of_labels(table)):
        return [(labels,)]
    if role in ("question", "context", "answer"):
        for paths in islice(_paths_by_depth(table, role), 1, None):
            paths = [path for path in paths if plain(path[-1]) != "text" and not _NOT_LABELS.search(plain(path[0]))]
            if names := candidates(role, [path[-1] for path in paths], table.columns):
                return [path for path in paths if path[-1] in names]
    return []


def _column_of_labels(table: Table) -> str | None:
    """Finds a column of answers that has one of a labelling tool's names, such as `annotations`."""

    def keys_in(name: str) -> list[set[str]]:
        return [set(each) for each in objects_in(table.sample_of(name), 1)]

    named = (name for usual in _LABEL_NAMES for name in table.names if plain(name) == usual)
    found = next((name for name in named if _holds_labels(name, table.sample_of(name))), None)
    if found and (keys := keys_in(found)):
        # A form may ask for several kinds of span, and only the user knows which is the answer.
        rivals = (name for name in table.names if name != found and not _NOT_LABELS.search(plain(name)))
        return None if any(keys_in(name) == keys for name in rivals) else found
    return found


def _holds_labels(name: str, cells: list[Any]) -> bool:
    objects = objects_in(cells, _MOST_OBJECTS)
    if objects and not plain(name).startswith("annotation"):  # These may be a model's replies, or a row's tags.
        return any(_SIGN_OF_A_LABEL.search(plain(key)) for each in objects for key in each)
    return bool(objects) or any(isinstance(item, list) for cell in cells if isinstance(cell, list) for item in cell)


def _paths_by_depth(table: Table, role: str) -> Iterator[list[KeyPath]]:
    """Yields the columns, then the keys inside them, and so on. Only answers are looked for inside answers."""
    yield [(name,) for name in table.names]
    sample, names = table.sample[:_MOST_OBJECTS], table.names[:_MOST_PATHS]
    level: dict[KeyPath, list[Any]] = {(name,): [row.get(name) for row in sample] for name in names}
    for _ in range(_DEEPEST):
        deeper: dict[KeyPath, list[Any]] = {}
        for path, values in level.items():
            if role == "answer" or not candidates("answer", path[-1:], Columns()):
                for each in objects_in(values, _MOST_OBJECTS):
                    for key, value in islice(each.items(), _MOST_PATHS):
                        deeper.setdefault((*path, str(key)), []).append(value)
        level = dict(islice(deeper.items(), _MOST_PATHS))
        yield list(level)


def all_columns(table: Table) -> list[str]:
    """Lists the columns and the keys inside them, as a flag would name them."""
    return [".".join(path) for paths in _paths_by_depth(table, "answer") for path in paths]


def listed(names: Sequence[str]) -> str:
    return ", ".join([repr(name[:40]) for name in names if name.strip()][:30])
