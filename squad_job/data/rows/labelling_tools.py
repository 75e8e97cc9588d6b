"""Converts Label Studio's and Prodigy's exports to plain rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from squad_job.data.rows.cells import text_of
from squad_job.data.rows.records import Malformed, Row, Table

# The cell that marks a row which nobody has labelled, or whose label was turned down.
NO_LABEL = "\0no label"
_LABELS = "\0labels"
_VERDICTS = ("accept", "reject", "ignore")


def as_plain_rows(table: Table) -> Table:
    names = set(table.names)
    if "data" in names and names & {"annotations", "completions"}:
        return _label_studio_tasks(table)
    if names >= {"annotator", "annotation_id"}:
        return _label_studio_annotations(table)
    if "answer" in names and names & {"spans", "_task_hash", "_input_hash"}:
        return _prodigy(table)
    return table


def _label_studio_tasks(table: Table) -> Table:
    """Converts Label Studio's default JSON. Each control of the labelling form becomes a column."""
    tasks = list(table.rows)
    if not all(isinstance(task.get("data"), dict) for _, task in tasks):
        return replace(table, rows=tasks)
    rows: list[Row] = []
    controls: dict[str, None] = {}
    for where, task in tasks:
        try:
            done = [each for each in task.get("annotations") or task.get("completions") or () if not _was_skipped(each)]
            labels = _answers_by_control(done)
        except (AttributeError, TypeError):
            raise Malformed(f"{where}: its annotations are not as Label Studio writes them. Export it again.") from None
        controls |= dict.fromkeys(labels)
        rows.append((where, {"id": task.get("id"), **task["data"], NO_LABEL: not done, _LABELS: labels}))
    # A task's data may hold a draft answer under a control's name. It is not what the labeller chose.
    rows = [(where, {**cells, **{name: cells[_LABELS].get(name) for name in controls}}) for where, cells in rows]
    answer = table.columns.answer or (next(iter(controls)) if len(controls) == 1 else None)
    if not controls or (answer and answer not in controls):
        rows = [(where, {**cells, NO_LABEL: False}) for where, cells in rows]
    return Table(names_in(rows), rows, replace(table.columns, answer=answer))


def _was_skipped(annotation: Mapping[str, Any]) -> bool:
    return bool(annotation.get("was_cancelled") or annotation.get("skipped"))


def _answers_by_control(annotations: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    answers: dict[str, list[Any]] = {}
    for result in (result for annotation in annotations for result in annotation.get("result") or ()):
        value, control = result.get("value") or {}, str(result.get("from_name", "answer"))
        if "start" in value and "startOffset" not in value:
            answers.setdefault(control, []).append(value)
        elif text := value.get("text"):  # It was typed in, or marked in HTML, where a start names an element.
            answers.setdefault(control, []).extend(text if isinstance(text, list) else [text])
    return answers


def _label_studio_annotations(table: Table) -> Table:
    """Converts Label Studio's CSV and JSON-MIN, which have a row for each labeller, or one for an unlabelled task."""

    def rows() -> Iterator[Row]:
        for where, cells in table.rows:
            yield where, {**cells, NO_LABEL: not text_of(cells.get("annotation_id")).strip()}

    return replace(table, rows=rows(), has_row_per_labeller=True)


def _prodigy(table: Table) -> Table:
    """Converts Prodigy's rows, where `answer` is the labeller's verdict, and `meta` often holds the question."""
    given = list(table.rows)
    if not all(cells.get("answer") in (*_VERDICTS, None, "") for _, cells in given):
        return replace(table, rows=given)
    rows: list[Row] = []
    for where, cells in given:
        meta = cells["meta"] if isinstance(cells.get("meta"), dict) else {}
        asked = {name: value for name, value in meta.items() if name in ("question", *vars(table.columns).values())}
        rows.append(
            (where, {**asked, **cells, "answer": cells.get("spans"), NO_LABEL: cells.get("answer") != "accept"})
        )
    return Table(names_in(rows), rows, table.columns, has_row_per_labeller=True)


def names_in(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for _, cells in rows for name in cells)
    return [name for name in names if name not in (NO_LABEL, _LABELS)]
