"""Makes eval_review.csv, which lists the scored questions with the likeliest wrong labels first."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from squad_job.data.examples import BY_MODEL, GROUP, LABELLED_BY, Example, Span
from squad_job.data.rows.names import plain
from squad_job.data.sheets import EXCEL_CELL, MODEL_ANSWER, as_csv, kept_as_text, label_cells
from squad_job.evaluation.predictions import Answer, plain_text, shared_characters
from squad_job.evaluation.scoring import Rules, score_answer

log = logging.getLogger(__name__)

_COLUMNS = ("id", "question", "context", "answer", "answer_start", MODEL_ANSWER, "doubt")
_MOST_CHARACTERS = 200_000_000  # Each row repeats its context.


class Reviewed(NamedTuple):
    example: Example
    model_answers: list[str]
    doubt: float | None  # None for a question that the model was trained on, as it has learnt even a wrong label


def agreement(answer: Answer, example: Example, rules: Rules) -> float:
    """Measures from 0 to 1 how well a candidate supports a question's label.

    Spans count by their places, as a stray word in common is no support. The root makes other edges count for little.
    """
    if not (answer.text and example.answers):
        return float(not answer.text and not example.answers)
    if answer.start is None or not example.target:
        return math.sqrt(score_answer(example, answer.text, rules).f1)
    return math.sqrt(max(_overlap_f1(answer, truth) for truth in example.answers))


def _overlap_f1(answer: Answer, truth: Span) -> float:
    if plain_text(answer.text) == plain_text(truth.text):
        return 1.0
    return 2 * shared_characters(answer, truth) / (len(answer.text) + len(truth.text))


def review_sheet(reviewed: Sequence[Reviewed], group_column: str | None) -> str | None:
    """Returns the CSV, or None if it would be too large. Further columns keep the groups and the model's labels."""
    lengths = [len(each.example.context) for each in reviewed]
    if sum(lengths) > _MOST_CHARACTERS:
        log.info("No review sheet is written, as it would hold over %d million characters", _MOST_CHARACTERS // 10**6)
        return None
    if max(lengths) > EXCEL_CELL:
        log.info("Some contexts are too long for Excel, which would cut them. Edit the review sheet in LibreOffice")
    group = group_column or GROUP
    in_order = sorted(reviewed, key=lambda each: 1 if each.doubt is None else -each.doubt)
    further = {} if plain(group) in map(plain, _COLUMNS) else {group: [each.example.group for each in in_order]}
    further[LABELLED_BY] = [BY_MODEL * each.example.is_model_labelled for each in in_order]
    further = {name: cells for name, cells in further.items() if any(cells)}
    rows = ([*_cells(each), *more] for each, *more in zip(in_order, *further.values(), strict=True))
    return as_csv([*_COLUMNS, *further], rows, kept_as_text)


def _cells(reviewed: Reviewed) -> list[object]:
    example, given, doubt = reviewed
    return [example.id, example.question, example.context, *label_cells(example.answers), " | ".join(given), doubt]
