"""Scores a file of predictions, from any system, against a file of questions."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from squad_job.data.examples import Example
from squad_job.errors import InputError, clipped, count_of
from squad_job.evaluation.languages import language_hint
from squad_job.evaluation.scoring import (
    Rules,
    best_thresholds,
    f1_of_never_answering,
    model_labelled_warning,
    never_answering_warning,
    score,
    score_answer,
    threshold_curve,
)
from squad_job.runtime.files import read_json
from squad_job.runtime.text import decoded

log = logging.getLogger(__name__)

_CHANCE_F1 = 0.25  # Unrelated answers reach this much through words such as "of".


def score_files(
    examples: Sequence[Example],
    predictions_file: Path,
    null_odds_file: Path | None,
    language: str = "squad",
    markers: Collection[str] = (),
) -> dict[str, float]:
    """Computes the official metrics. A prediction that is one of the data's "no answer" `markers` counts as empty."""
    given = read_by_id(predictions_file, str, "an answer's text (or, with --multi_span, to a list of them)")
    predictions = {question_id: "" if text.strip() in markers else text for question_id, text in given.items()}
    check_predictions(examples, predictions, predictions_file, language)
    rules = Rules.of(examples, null_odds_file is not None, language)
    if sign := _sign_of_another_file(examples, predictions, rules):
        log.warning(
            "The predictions in %s do not look like this file's: %s. Check that they were made from it, with its "
            "questions in the same order.",
            *(predictions_file, sign),
        )
    scores = score(examples, predictions, rules)
    if warning := never_answering_warning(scores["f1"], f1_of_never_answering(examples, rules)):
        log.warning("%s", warning)
    if not rules.version_2:
        return {"exact_match": scores["exact"]} | scores  # The v1.1 scorer's name for it.
    if null_odds_file:
        null_odds = read_by_id(null_odds_file, int | float, "a number")
        if lacking := [e.id for e in examples if e.id in predictions and e.id not in null_odds]:
            raise InputError(
                f"{null_odds_file} lacks {lacking[0]}. Use the odds that were written with the predictions."
            )
        scores |= best_thresholds(threshold_curve(examples, predictions, null_odds, rules))
    return scores


def check_predictions(
    examples: Sequence[Example], predictions: Collection[str], predictions_file: Path, language: str
) -> None:
    """Refuses a file with none of the data's ids, and warns of missing ones, and of what makes the scores mislead."""
    missing = [example.id for example in examples if example.id not in predictions]
    if len(missing) == len(examples):
        raise InputError(f"{predictions_file} has none of the data's ids, such as {missing[0]}. Check the two files.")
    if missing:
        log.warning("With no prediction, %s will score 0, such as %s", count_of(len(missing), "question"), missing[0])
    for warning in filter(None, [language_hint(examples, language), model_labelled_warning(examples)]):
        log.warning("%s", warning)


def read_by_id(path: Path, kind: Any, expected: str) -> dict[str, Any]:
    values = read_json(path, lambda content: decoded(content, str(path)))
    if not isinstance(values, dict):
        raise InputError(f"{path} must be one JSON object that maps each question's id to {expected}.")
    for question_id, value in values.items():
        if not isinstance(value, kind):
            raise InputError(
                f"{path} must map each question's id to {expected}, but {clipped(question_id)!r} maps to another thing."
            )
    return values


def _sign_of_another_file(examples: Sequence[Example], predictions: Mapping[str, str], rules: Rules) -> str | None:
    """Says why the predictions seem to have been made for other questions, if they do.

    Ids do not show it: every file without them is numbered from 1, and a translation keeps its original's.
    """
    answered = [(example, text) for example in examples if _letters(text := predictions.get(example.id, ""))]
    unlikely = [example.id for example, text in answered if not _may_answer(example, text, rules)]
    if len(unlikely) > len(answered) / 2:
        return (
            f"{len(unlikely)} of {len(answered)} answers, such as that for the id {unlikely[0]}, are neither in "
            "their context nor like a true answer"
        )
    # The rest is only for ids that are row numbers, as the reader or a data frame gives them. Dropped rows leave gaps.
    if not all(example.id.isdecimal() and len(example.id) <= len(str(2 * len(examples))) for example in examples):
        return None
    if further := predictions.keys() - {example.id for example in examples}:
        return (
            f"its {len(examples)} questions are known only by their numbers, and {len(further)} further ids are given"
        )
    if misplaced := _misplaced(examples, answered):
        return f"{misplaced} answers are right for another of its questions, and few or none for their own"
    return None


def _may_answer(example: Example, text: str, rules: Rules) -> bool:
    """Tells whether a text is plausible. Other systems change spaces and case, and a generator need not quote."""
    return (
        text in example.context
        or score_answer(example, text, rules).f1 > _CHANCE_F1
        or _letters(text) in _letters(example.context)
    )


def _misplaced(examples: Sequence[Example], answered: list[tuple[Example, str]]) -> int:
    """Counts the answers that are right only for another question, as after rows were sorted, or gives 0 if few are.

    Each text counts once, as a weak model gives the same one to many questions.
    """
    right_for, given_to = defaultdict(set), defaultdict(set)
    for example in examples:
        for answer in example.answers:
            right_for[_letters(answer.text)].add(example.id)
    for example, text in answered:
        given_to[_letters(text)].add(example.id)
    is_right = [bool(ids & right_for[text]) for text, ids in given_to.items() if text in right_for]
    misplaced = is_right.count(False)
    return misplaced if misplaced > max(2, 5 * sum(is_right), len(given_to) / 5) else 0


@lru_cache(maxsize=8)  # A context's questions come together.
def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))
