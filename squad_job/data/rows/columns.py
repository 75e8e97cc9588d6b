"""One row for each question: which column is which, and what a row says."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from squad_job.config.declaration import BOOLEAN_WORDS
from squad_job.data.rows.answers import claims_of, text_of
from squad_job.data.rows.labelling_tools import NO_LABEL, as_plain_rows
from squad_job.data.rows.records import Columns, Malformed, Parsed, Record, Row, Table
from squad_job.data.rows.tagged_tokens import joined, tag_lists_in, tagged_spans, tokens_in
from squad_job.errors import clipped

# For each role, tiers of names. A name in an earlier tier wins; two in one tier are ambiguous.
_USUAL_NAMES = {
    "question": [["question"], ["questions", "questiontext", "query"]],
    "context": [
        ["context"],
        ["contexts", "contexttext", "passage", "paragraph"],
        ["document", "article", "text"],
        ["tokens"],
    ],
    "answer": [["answers"], ["answer"], ["answertext", "answerstext", "answertexts"]],
    "id": [["id"], ["qid", "questionid", "qasid"], ["uid", "exampleid"]],
    "start": [["answerstart", "answersanswerstart", "answerstarts"], ["startposition", "startchar", "start"]],
    "impossible": [["isimpossible"], ["impossible", "unanswerable", "noanswer"]],
}
_ALL_USUAL_NAMES = {name for tiers in _USUAL_NAMES.values() for tier in tiers for name in tier}


@lru_cache(maxsize=1 << 16)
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
    known = _ALL_USUAL_NAMES | {_plain(name) for name in vars(columns).values() if name}
    names = [name for name in {name[:200] for name in names} if _plain(name) in known]
    roles = {role for role in _USUAL_NAMES if _candidates(role, names, columns)}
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
                raise Malformed(
                    f"the columns {clipped(found[0])!r} and {clipped(found[1])!r} could both be the {role}. {fix}."
                )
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
            question_id, marked = text_of(cell(self.id)).strip() or None, is_marked(cell(self.impossible))
            record = Record(where, question_id, "", "", (), marked, has_label=not cells.get(NO_LABEL))
            if (tokens := tokens_in(cell(self.context))) and (tagged := self._of_tokens(record, tokens, cells)):
                return tagged
            question, context = text_of(cell(self.question)), text_of(cell(self.context))
            answers = claims_of(cell(self.answer), cell(self.start), context) if with_answers else ()
            return replace(record, question=question, context=context, answers=answers)
        except Malformed as fault:
            raise Malformed(f"{where}: {fault}") from None

    def _of_tokens(self, record: Record, tokens: list[Any], cells: Mapping[str, Any]) -> Record | None:
        """None if nothing shows that the list holds tokens, as it may hold paragraphs."""
        others = [cell for name, cell in cells.items() if name not in (self.question, self.context)]
        given = cells.get(self.answer) if self.answer else None
        tag_lists, words = tag_lists_in([given]) or tag_lists_in(others), tokens_in(cells.get(self.question))
        if not (tag_lists or words):
            return None
        if len(tag_lists) > 1:
            raise Malformed("two columns hold B, I and O labels. Name one with --answer_column.")
        question = joined(words) if words else text_of(cells.get(self.question))
        record = replace(record, question=question, context=joined(tokens))
        if tag_lists:
            answers = tagged_spans(tokens, tag_lists[0])
            return replace(record, answers=answers, marked_impossible=record.marked_impossible or not answers)
        if (labels := tokens_in(given)) and len(labels) == len(tokens):
            raise Malformed(f"its labels begin {clipped(str(labels[:5]))}. Give B, I or O for each token.")
        # Offsets may count tokens here, so the text alone decides.
        answers = tuple(claim._replace(start=None) for claim in claims_of(given, None, record.context) if claim.text)
        return replace(record, answers=answers, has_label=record.has_label and given not in (None, "", []))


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
    table = as_plain_rows(Table(names, rows, columns))
    layout = Layout.of(table.names, table.columns)

    def records() -> Iterator[Record]:
        for where, cells in table.rows:
            if not all(name == NO_LABEL or _is_blank(value) for name, value in cells.items()):
                yield layout.record(where, cells, with_answers=with_answers)

    unused = [name for name in table.names if name.strip() and name not in vars(layout).values()]
    return Parsed(format_name, records(), () if layout.answer else tuple(unused), table.has_row_per_labeller)


def plain_values(value: Any) -> Any:
    """With numpy's arrays and numbers as Python's own."""
    if isinstance(value, Mapping):
        return {str(key): plain_values(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _is_blank(value: Any) -> bool:
    return not isinstance(value, list | dict) and not text_of(value).strip()
