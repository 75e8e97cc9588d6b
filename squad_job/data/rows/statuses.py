"""Tells a finished label from one that is pending, skipped or turned down."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from squad_job.config.declaration import BOOLEAN_WORDS
from squad_job.data.rows.cells import is_blank
from squad_job.data.rows.names import plain
from squad_job.data.rows.records import Cells, Table

_FINISHED = {
    *("submitted", "completed", "complete", "done", "finished", "final", "labelled", "labeled", "annotated"),
    *("answered", "accept", "accepted", "approved", "validated", "verified", "reviewed", "confirmed", "valid", "ok"),
    *("unanswerable", "noanswer", "impossible"),
}
_UNFINISHED = {
    *("pending", "draft", "todo", "new", "default", "inprogress", "notstarted", "incomplete", "wip", "notdone"),
    *("unlabelled", "unlabeled", "notlabelled", "notlabeled", "unannotated", "skip", "skipped", "ignore", "ignored"),
    *("discard", "discarded", "reject", "rejected", "declined", "incorrect", "wrong", "invalid", "cancelled"),
    *("canceled", "deleted"),
}
# An order or a contract may be pending or a draft too, but only a label is any of these.
_ONLY_OF_LABELS = {
    *("submitted", "labelled", "labeled", "annotated", "validated", "unlabelled", "unlabeled", "unannotated"),
    *("skip", "skipped", "discard", "discarded", "reject", "rejected", "incorrect"),
}
_STATUS_NAMES = {
    f"{of}{word}"
    for of in ("label", "labeling", "labelling", "annotation", "answer", "response", "review")
    for word in ("status", "state")
}
_DONE_FLAGS = {f"{verb}{word}" for verb in ("", "is") for word in ("labeled", "labelled", "annotated")}
# Each of these, when true, says that there is no label.
_FLAGS = {f"{verb}{word}" for verb in ("", "is", "was") for word in ("skipped", "discarded", "rejected")}
_FLAGS |= {"wascancelled", "badquestion", "isquestionbad"}


def truth_of(value: Any) -> bool | None:
    """Reads a flag, or the share of labellers who set it. Gives None for anything else."""
    word = str(value).strip().lower()
    try:
        return float(word) >= 0.5 if 0 <= float(word) <= 1 else None
    except ValueError:
        return BOOLEAN_WORDS.get(word)


def is_finished(cells: Cells, names: Sequence[str]) -> bool:
    """Tells whether none of these statuses and flags turns the label down."""
    return not any(
        truth_of(cells.get(name)) if plain(name) in _FLAGS else plain(str(cells.get(name))[:40]) in _UNFINISHED
        for name in names
    )


def status_keys(answer: Cells) -> list[str]:
    return [key for key in answer if plain(key) == "status" or plain(key) in _STATUS_NAMES or plain(key) in _FLAGS]


@dataclass(frozen=True)
class StatusColumn:
    name: str
    is_about_labels: bool  # Otherwise it may be about the document, and no answer is left out for it.
    finished_words: frozenset[str] | None  # Only under these does a blank answer mean that there is none.

    def allows(self, cells: Cells, *, has_label: bool) -> bool:
        """Tells whether the row's status lets it be used: with its answer, or as unanswerable if it has no label."""
        value = cells.get(self.name)
        if plain(self.name) in _DONE_FLAGS:
            return has_label or truth_of(value) is not False
        if not is_finished(cells, [self.name]):
            return has_label and not self.is_about_labels
        return has_label or self.finished_words is None or _word(value) in {"", *self.finished_words}


def status_columns(table: Table, answer: str, warnings: list[str]) -> list[StatusColumn]:
    """Finds the columns that say whether a row's label is finished.

    A bare `status` or `state` may be about the row's document. Unless it has a word that only a label could have, the
    answers of its unfinished rows are read, with a warning.
    """
    answered = [row for row in table.sample if not (is_blank(row.get(answer)) or row.get(answer) in ([], "[]"))]
    columns = []
    for name in table.names:
        key = plain(name)
        if key in _FLAGS | _DONE_FLAGS:
            if all(is_blank(cell) or truth_of(cell) is not None for cell in table.sample_of(name)):
                columns.append(StatusColumn(name, True, None))
        elif key in _STATUS_NAMES | {"status", "state", "metastatus", f"{plain(answer)}status"}:
            words = set(map(_word, table.sample_of(name)))
            is_about_labels = key not in ("status", "state", "metastatus") or bool(words & _ONLY_OF_LABELS)
            in_use = _FINISHED | {_word(row.get(name)) for row in answered}
            columns.append(StatusColumn(name, is_about_labels, frozenset(in_use) if is_about_labels else None))
            if not is_about_labels and (kept := [row for row in answered if not is_finished(row, [name])]):
                warnings.append(
                    f"its column {name!r} may not be about the labels, so the answers of rows that are "
                    f"{kept[0][name]!r:.40} are read. To leave those out, rename the column label_status"
                )
    return columns


def _word(status: Any) -> str:
    return "" if is_blank(status) else plain(str(status)[:40])
