"""A spreadsheet of what each document answers to each question."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from squad_job.data.examples import Example
from squad_job.evaluation.results import Results
from squad_job.runtime.files import write_text

TABLE = "predict_table.csv"
_OF_AN_ANSWER = ("answer", "score", "confidence", "start", "end")


def every_pair(documents: Mapping[str, str], questions: Sequence[str]) -> list[Example]:
    """Each id is the question's number, a colon and the document's name."""
    return [
        Example(f"{number}:{name}", question, text, labelled=False)
        for name, text in documents.items()
        for number, question in enumerate(questions)
    ]


def write_table(path: Path, results: Results, top_k: int | None) -> None:
    """A row for each answer, and an empty one where a document has none."""
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["document", "question", *_OF_AN_ANSWER])
    for example, prediction in zip(results.examples, results.predictions, strict=True):
        answers = [answer.summary() for answer in results.top(prediction, top_k) if answer.text]
        for answer in answers or [{}]:
            row = [example.id.partition(":")[2], example.question, *map(answer.get, _OF_AN_ANSWER)]
            writer.writerow(map(_as_cell, row))
    write_text(path, "\ufeff" + table.getvalue())  # Without that mark, Excel does not take it for UTF-8.


def _as_cell(value: object) -> object:
    """A spreadsheet would run a text that begins like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value
