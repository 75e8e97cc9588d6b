"""Notices predictions that were made for other questions.

Ids do not show it: every file without them is numbered from 1, and a translation keeps its original's.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

from squad_job.data.examples import Example
from squad_job.evaluation.scoring import Rules, score_answer

_CHANCE_F1 = 0.25  # Unrelated answers reach this much through words such as "of".


def sign_of_another_file(examples: Sequence[Example], predictions: Mapping[str, str], rules: Rules) -> str | None:
    answered = [(example, text) for example in examples if _letters(text := predictions.get(example.id, ""))]
    unlikely = [example.id for example, text in answered if not _may_answer(example, text, rules)]
    if len(unlikely) > len(answered) / 2:
        return (
            f"{len(unlikely)} of {len(answered)} answers, such as that for the id {unlikely[0]}, are neither in "
            "their context nor like a true answer"
        )
    if not _are_numbered(examples):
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


def _are_numbered(examples: Sequence[Example]) -> bool:
    """Tells whether the ids are row numbers, as the reader or a data frame gives them. Dropped rows leave gaps."""
    return all(example.id.isdecimal() and len(example.id) <= len(str(2 * len(examples))) for example in examples)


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
