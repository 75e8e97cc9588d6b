"""One row for each question: which column is which, and what a row says."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from squad_job.data.formats.answers import spans_of, text_of
from squad_job.data.formats.records import Columns, Malformed, Parsed, Record
from squad_job.setting import BOOLEAN_WORDS

Row = tuple[str, Mapping[str, Any]]  # where it is, and its cells by column

# For each role, tiers of names. A name in an earlier tier wins; two in one tier are ambiguous.
_USUAL_NAMES = {
    "question": [["question"], ["questions", "questiontext", "query"]],
    "context": [["context"], ["contexts", "contexttext", "passage", "paragraph"], ["document", "article", "text"]],
    "answer": [["answers"], ["answer"], ["answertext", "answerstext", "answertexts"]],
    "id": [["id"], ["qid", "questionid", "qasid"], ["uid", "exampleid"]],
    "start": [["answerstart", "answersanswerstart", "answerstarts"], ["startposition", "startchar", "start"]],
    "impossible": [["isimpossible"], ["impossible", "unanswerable", "noanswer"]],
}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _candidates(role: str, names: Sequence[str], columns: Columns) -> list[str]:
    if given := getattr(columns, role, None):
        return [name for name in names if name == given] or [name for name in names if _plain(name) == _plain(given)]
    taken = {_plain(name) for name in vars(columns).values() if name}
    tiers = (
        [name for name in names if _plain(name) in tier and _plain(name) not in taken] for tier in _USUAL_NAMES[role]
    )
    return next(filter(None, tiers), [])


def header_likeness(names: Sequence[str], columns: Columns) -> tuple[bool, int]:
    """Whether these cells name a question and a context, and how many columns they name in all."""
    roles = {role for role in _USUAL_NAMES if _candidates(role, [name[:200] for name in names], columns)}
    return roles >= {"question", "context"}, len(roles)


@dataclass(frozen=True)
class Layout:
    """The column for each role, or None."""

    question: str
    context: str
    answer: str | None
    id: str | None
    start: str | None
    impossible: str | None

    @classmethod
    def of(cls, names: Sequence[str], columns: Columns) -> "Layout":
        chosen: dict[str, Any] = {}
        for role in _USUAL_NAMES:
            found, given = _candidates(role, names, columns), getattr(columns, role, None)
            if len(found) > 1:
                fix = f"Name one with --{role}_column, or rename one" if hasattr(columns, role) else "Rename one"
                raise Malformed(f"the columns {found[0]!r} and {found[1]!r} could both be the {role}. {fix}.")
            if not found and (given or role in ("question", "context")):
                raise Malformed(
                    f"there is no {repr(given) if given else role} column. The columns found are: "
                    f"{listed(names) or 'none'}. Name the right one with --{role}_column."
                )
            chosen[role] = found[0] if found else None
        return cls(**chosen)

    def record(self, where: str, cells: Mapping[str, Any], *, with_answers: bool) -> Record:
        def cell(column: str | None) -> Any:
            return None if column is None else cells.get(column)

        try:
            context = text_of(cells.get(self.context))
            answers = spans_of(cell(self.answer), cell(self.start), context) if with_answers else ()
            question, question_id = text_of(cells.get(self.question)), text_of(cell(self.id)).strip()
            return Record(where, question_id or None, question, context, answers, is_marked(cell(self.impossible)))
        except Malformed as fault:
            raise Malformed(f"{where}: {fault}") from None


def is_marked(value: Any) -> bool:
    word = text_of(value).strip().lower().removesuffix(".0")
    if word and word not in BOOLEAN_WORDS:
        raise Malformed(f"is_impossible is {word[:40]!r}. Give true or false.")
    return BOOLEAN_WORDS.get(word, False)


def listed(names: Sequence[str]) -> str:
    return ", ".join([repr(name[:40]) for name in names if name.strip()][:30])


def parse_rows(
    format_name: str, names: Sequence[str], rows: Iterable[Row], columns: Columns, with_answers: bool
) -> Parsed:
    layout = Layout.of(names, columns)

    def records() -> Iterator[Record]:
        for where, cells in rows:
            if not all(_is_blank(value) for value in cells.values()):
                yield layout.record(where, cells, with_answers=with_answers)

    unused = (
        () if layout.answer else tuple(name for name in names if name.strip() and name not in vars(layout).values())
    )
    return Parsed(format_name, records(), unused)


def plain_values(value: Any) -> Any:
    """With numpy's arrays and numbers as Python's own."""
    if isinstance(value, Mapping):
        return {str(key): plain_values(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _is_blank(value: Any) -> bool:
    return not isinstance(value, list | dict) and not text_of(value).strip()
