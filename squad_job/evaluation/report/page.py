"""Renders one self-contained page that shows where a model goes wrong. The template escapes all of the user's text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import jinja2

from squad_job.evaluation.confidence.reliability import FEWEST_ANSWERS, Reliability
from squad_job.evaluation.report.scored import ScoredAnswer
from squad_job.evaluation.score_sheet import ScoreSheet
from squad_job.evaluation.scoring import Score

NEVER_ANSWERING = "never answering"  # a key beside the scores
# Characters of context on each side of an answer. The more answers there are, the fewer each gets.
_MAX_MARGIN, _MIN_MARGIN, _TOTAL_MARGIN = 400, 40, 2_000_000
_FIGURES = {"Exact match": "exact", "F1": "f1", "F1, answerable": "HasAns_f1", "F1, unanswerable": "NoAns_f1"}
_FIGURES |= {"F1 of never answering": NEVER_ANSWERING, "BLEU-4": "bleu_4", "ROUGE-L": "rouge_l"}
_FIGURES |= {"Span F1, exact": "span_exact_f1", "Span F1, overlap": "span_overlap_f1", "AUPR": "aupr"}


def render_report(
    answers: Sequence[ScoredAnswer],
    sheet: ScoreSheet,
    scores: dict[str, float],
    reliability: Reliability | None,
    curve: Sequence[tuple[float, Score]],
    threshold: float,
    warnings: Sequence[str] = (),
) -> str:
    wrong = sorted((each for each in answers if not each.score.exact), key=lambda each: each.score.f1)
    right = [each for each in answers if each.score.exact]
    groupings: dict[str, Callable[[ScoredAnswer], tuple[int, str]]] = {
        "Question word": lambda each: (each.question_word == "other", each.question_word),
        "Answer length (words)": lambda each: _bucket(each.answer_words, (1, 2, 3, 5, 10, 20)),
        "Context length (words)": lambda each: _bucket(each.context_words, (1, 100, 150, 250, 500, 2000)),
    }
    intervals = sheet.intervals()
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        total=len(answers),
        origin=sheet.origin,
        span_threshold=scores["span_threshold"] if sheet.multi_span else None,
        contexts=len(set(sheet.contexts)),
        figures={label: (scores[key], intervals.get(key)) for label, key in _FIGURES.items() if key in scores},
        reliability=reliability,
        fewest_answers=FEWEST_ANSWERS,
        warnings=warnings,
        tables={title: _rows(answers, group_of) for title, group_of in groupings.items()},
        curve=[(odds, score.f1) for odds, score in curve],
        threshold=threshold,
        wrong_count=len(wrong),
        listed=[(each, _margin(len(group))) for group in (wrong, right) for each in group],
    )


def _margin(count: int) -> int:
    return min(max(_TOTAL_MARGIN // count, _MIN_MARGIN), _MAX_MARGIN)


def _rows(
    answers: Sequence[ScoredAnswer], group_of: Callable[[ScoredAnswer], tuple[int, str]]
) -> Iterator[tuple[Any, ...]]:
    """Yields each group's label, its count, its EM and its F1."""
    for (_, label), group in groupby(sorted(answers, key=group_of), group_of):
        scores = [each.score for each in group]
        yield label, len(scores), *(100 * sum(column) / len(scores) for column in zip(*scores, strict=True))


def _bucket(count: int, firsts: Sequence[int]) -> tuple[int, str]:
    for first, beyond in pairwise(firsts):
        if first <= count < beyond:
            return first, str(first) if beyond == first + 1 else f"{first}–{beyond - 1}"
    return (firsts[-1], f"{firsts[-1]}+") if count else (0, "no answer")
