"""Decides which column has which role, and reads a row's question and context."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from squad_job.data.rows.cells import structure_in, text_of
from squad_job.data.rows.names import USUAL_NAMES, all_columns, find_column, listed
from squad_job.data.rows.records import KeyPath, Malformed, Remarks, Table
from squad_job.data.rows.tagged_tokens import joined, tag_lists_in, tokens_in
from squad_job.data.rows.texts import Context, context_of, value_at

Cells = Mapping[str, Any]


class Texts(NamedTuple):
    question: str
    context: Context
    tags: list[str] | None = None  # B, I or O for each of the context's tokens


class Layout:
    def __init__(self, table: Table, *, prints_lists: bool) -> None:
        """Finds the columns. With `prints_lists`, the format has no lists, so a cell can only hold a printed one."""
        is_squads = "qas" in table.opened and not table.columns.id
        if is_squads and "qid" in table.names:
            # MRQA's scorer goes by `qid`, and some of its files keep the source's `id` beside it.
            table = replace(table, columns=replace(table.columns, id="qid"))
        self.paths = {role: _column_for(role, table) for role in USUAL_NAMES}
        if is_squads and self.paths["id"] not in (("id",), ("qid",)):
            self.paths["id"] = None  # Any other id may count only within its paragraph.
        used = {path[0] for path in self.paths.values() if path}
        self.other_columns = [name for name in table.names if name not in used]
        self.remarks = Remarks()
        self._prints_lists = prints_lists
        self._last: tuple[Any, Context] = (None, Context(""))  # A context's questions come together.

    def cell(self, role: str, cells: Cells) -> Any:
        if not (path := self.paths[role]):
            return None
        return value_at(structure_in(cells.get(path[0])), path[1:]) if path[1:] else cells.get(path[0])

    def texts(self, cells: Cells) -> Texts:
        question, context = self.cell("question", cells), self.cell("context", cells)
        if type(question) is str and type(context) is str and not context.startswith(("[", "{")):
            return Texts(question, Context(context))
        if (tokens := tokens_in(context)) and (tagged := self._of_tokens(question, tokens, cells)):
            return tagged
        # JSON with objects may be the very text that is asked about.
        if self._prints_lists and type(context) is str and not context.lstrip("[ \r\n").startswith(('{"', "{\n", "{ ")):
            with suppress(Malformed):
                if (parsed := context_of(structure_in(context))).text != context and not self._answer_is_from_printed(
                    cells, context, parsed
                ):
                    return Texts(context_of(question).text, parsed)
        if context is not self._last[0]:
            self._last = context, context_of(context)
        return Texts(context_of(question).text, self._last[1])

    def _answer_is_from_printed(self, cells: Cells, printed: str, joined_up: Context) -> bool:
        """Tells whether the row's answer is from the list as it is printed, which is then the very text asked about."""
        answer, start = self.cell("answer", cells), str(self.cell("start", cells))
        if not (isinstance(answer, str) and answer and answer in printed):
            return False
        return answer not in joined_up.text or (start.isdecimal() and printed.startswith(answer, int(start)))

    def _of_tokens(self, question: Any, tokens: list[Any], cells: Cells) -> Texts | None:
        """Reads a list as tokens if there are labels for them, or if the question is a list too."""
        others = map(cells.get, self.other_columns)
        tag_lists, words = tag_lists_in([self.cell("answer", cells)]) or tag_lists_in(others), tokens_in(question)
        if len(tag_lists) > 1:
            raise Malformed("two columns hold B, I and O labels. Name one with --answer_column.")
        if not (tag_lists or words):
            return None
        context = Context(joined(tokens), tuple(map(text_of, tokens)))
        return Texts(joined(words) if words else text_of(question), context, next(iter(tag_lists), None))


def _column_for(role: str, table: Table) -> KeyPath | None:
    path, given = find_column(role, table), getattr(table.columns, role, None)
    if not path and (given or role in ("question", "context")):
        raise Malformed(
            f"there is no {repr(given) if given else role} column. The columns found are: "
            f"{listed(all_columns(table)) or 'none'}. Name the right one with --{role}_column."
        )
    return path
