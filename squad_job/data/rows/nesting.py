"""Turns any nested layout, or a labelling tool's export, into one plain row for each question.

The lists and objects on the way to the questions are opened one at a time. Each item becomes a row, which keeps the
cells around it, such as its paragraph's context.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from squad_job.data.rows.cells import is_keyed_by_id, items_in, objects_in, structure_in, text_of
from squad_job.data.rows.names import USUAL_NAMES, candidates, find_column, matching_paths, plain
from squad_job.data.rows.records import Cells, Malformed, Row, Table
from squad_job.data.rows.texts import text_key_of
from squad_job.errors import clipped

# The cell that marks a row which nobody has labelled, or whose label was turned down.
NO_LABEL = "\0no label"
_LABELS = "\0labels"
_SAMPLE_SIZE = 1000
_NO_TOKEN = re.compile(r"\S \S|\w[?\uff1f]")
_SQUAD_LISTS = ("qas", "paragraphs")
_ROLES_OF_A_QUESTION = [role for role in USUAL_NAMES if role not in ("question", "context")]


def one_row_per_question(table: Table) -> Table:
    table = _with_sample(_from_labelling_tool(table))
    while column := _column_to_explode(table):
        rows = list(_exploded_rows(table, column))
        table = _with_sample(replace(table, names=names_in(rows), rows=rows, opened=(*table.opened, column)))
    return table


def names_in(rows: Sequence[Row]) -> list[str]:
    names = dict.fromkeys(name for _, cells in rows for name in cells)
    return [name for name in names if name not in (NO_LABEL, _LABELS)]


def _with_sample(table: Table) -> Table:
    """Fills in the table's `sample`. An error in it is raised only later, as a missing column may be its cause."""
    rest, errors = iter(table.rows), []
    head: list[Row] = []
    try:
        head.extend(islice(rest, _SAMPLE_SIZE))
    except Malformed as error:
        errors.append(error)

    def rows() -> Iterator[Row]:
        yield from head
        if errors:
            raise errors[0]
        yield from rest

    return replace(table, rows=rows(), sample=[cells for _, cells in head])


def _column_to_explode(table: Table) -> str | None:
    if objects_in(table.sample_of("qas"), 1):
        return "qas"
    if any("qas" in paragraph for paragraph in objects_in(table.sample_of("paragraphs"), 1)):
        return "paragraphs"
    if not (path := find_column("question", table)):
        return next((name for name in _SQUAD_LISTS if name in table.names), None)
    return path[0] if path[1:] or any(_holds_questions(path[0], cell) for cell in table.sample_of(path[0])) else None


def _holds_questions(name: str, cell: Any) -> bool:
    """Tells objects and lists of questions from one question, which may be a list of its tokens."""
    if plain(name).endswith("s"):
        return isinstance(structure_in(cell), list | dict)
    if isinstance(cell, list):
        return 2 * sum(not isinstance(item, str) or bool(_NO_TOKEN.search(item)) for item in cell) > len(cell)
    return isinstance(structure_in(cell) if str(cell).startswith("{'") else cell, dict)


def _exploded_rows(table: Table, column: str) -> Iterator[Row]:
    """Yields a row for each item nested in `column`, like pandas' explode. Parallel lists are split along with it."""
    is_question = (column,) in matching_paths("question", table)
    contexts = {path[0] for path in matching_paths("context", table)} - {column}
    roles = {path[0]: role for role in _ROLES_OF_A_QUESTION for path in matching_paths(role, table)}
    for where, cells in table.rows:
        around = {name: cell for name, cell in cells.items() if name != column}
        value = structure_in(cells.get(column))
        items = items_in(value)
        own = [value] if items is None else items
        if is_question:
            own = [_as_cells(item, column, table) for item in own]
        elif not all(isinstance(item, dict) for item in own):
            raise Malformed(
                f"{where}: {clipped(column)!r} is missing, or is not a list of objects. Add it, or drop the record."
            )
        if items is None and not (isinstance(value, dict) and column in _SQUAD_LISTS):
            yield where, around | own[0]
            continue
        shares: dict[str, list[Any]] = {}
        for name in [name for name in around if name not in contexts and (is_question or name in roles)]:
            beside = structure_in(around[name])
            if (share := _split_by_question(beside, own)) is not None:
                shares[name] = share
            elif is_question and roles.get(name) == "answer":
                if len(own) > 1 and isinstance(beside, list | dict):
                    raise Malformed(f"{where} has {len(own)} questions, but not as many answers. Give one for each.")
            elif name in roles:
                del around[name]  # A paragraph's id is not its questions'.
        kept = {name: around[name] for name in contexts if name in around} if column == "qas" else {}
        for number, item in enumerate(own):
            shared = {name: share[number] for name, share in shares.items()}
            yield f"{where}, {clipped(column).removesuffix('s')} {number + 1}", around | shared | item | kept


def _as_cells(question: Any, column: str, table: Table) -> dict[str, Any]:
    """Gives a question's cells. An object's text takes the column's name, unless it has a key for the question."""
    if not isinstance(question, dict):
        return {column: question}
    if (key := text_key_of(question)) is None or set(candidates("question", list(question), table.columns)) - {key}:
        return question
    return {column if name == key else name: cell for name, cell in question.items()}


def _split_by_question(value: Any, questions: list[Any]) -> list[Any] | None:
    """Splits a cell into one part for each question, by an id such as `turn_id` or else in order. None if it cannot."""
    if isinstance(value, dict) and not is_keyed_by_id(value):
        parts = {key: _split_by_question(part, questions) for key, part in value.items()}
        shares = {key: share for key, share in parts.items() if share is not None}
        if not shares or len(shares) < len(parts):
            return None
        return [{key: share[number] for key, share in shares.items()} for number in range(len(questions))]
    if not isinstance(value, list):
        return None
    if value and questions and all(isinstance(item, dict) for item in value):
        for key in (key for key in value[0] if plain(key) in ("turnid", "questionid", "qid", "queryid")):
            ids = [str(question.get(key, question.get("id"))) for question in questions]
            by_id: dict[str, list[Any]] = {each: [] for each in ids}
            if len(by_id) == len(ids) and all(str(item.get(key)) in by_id for item in value):
                for item in value:
                    by_id[str(item.get(key))].append(item)
                return list(by_id.values())
    return value if len(value) == len(questions) else None


def _from_labelling_tool(table: Table) -> Table:
    """Converts Label Studio's and Prodigy's exports, and leaves any other table as it is."""
    names = set(table.names)
    if "data" in names and names & {"annotations", "completions"}:
        return _label_studio_tasks(table)
    if names >= {"annotator", "annotation_id"}:
        # Label Studio's CSV and JSON-MIN have a row for each labeller, or one for an unlabelled task.
        rows = ((where, {**row, NO_LABEL: not text_of(row.get("annotation_id")).strip()}) for where, row in table.rows)
        return replace(table, rows=rows, has_row_per_labeller=True)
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
            annotations = task.get("annotations") or task.get("completions") or ()
            done = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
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


def _answers_by_control(annotations: Iterable[Cells]) -> dict[str, list[Any]]:
    """Groups Label Studio's marked spans and typed texts by the form field (`from_name`) that they were entered in."""
    answers: dict[str, list[Any]] = {}
    for result in (result for annotation in annotations for result in annotation.get("result") or ()):
        value, control = result.get("value") or {}, str(result.get("from_name", "answer"))
        if "start" in value and "startOffset" not in value:
            answers.setdefault(control, []).append(value)
        elif text := value.get("text"):  # It was typed in, or marked in HTML, where a start names an element.
            answers.setdefault(control, []).extend(text if isinstance(text, list) else [text])
    return answers


def _prodigy(table: Table) -> Table:
    """Converts Prodigy's rows, where `answer` is the labeller's verdict, and `meta` often holds the question."""
    given = list(table.rows)
    if not all(cells.get("answer") in ("accept", "reject", "ignore", None, "") for _, cells in given):
        return replace(table, rows=given)
    rows: list[Row] = []
    for where, cells in given:
        meta = cells["meta"] if isinstance(cells.get("meta"), dict) else {}
        asked = {name: value for name, value in meta.items() if name in ("question", *vars(table.columns).values())}
        label = {"answer": cells.get("spans"), NO_LABEL: cells.get("answer") != "accept"}
        rows.append((where, {**asked, **cells, **label}))
    return Table(names_in(rows), rows, table.columns, has_row_per_labeller=True)
