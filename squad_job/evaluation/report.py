"""Renders one self-contained page that shows where a model goes wrong. The template escapes all of the user's text."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import jinja2

from squad_job.data.examples import Example, Span
from squad_job.errors import count_of
from squad_job.evaluation.confidence import FEWEST_ANSWERS, Reliability
from squad_job.evaluation.languages import count_words
from squad_job.evaluation.predictions import Answer
from squad_job.evaluation.score_sheet import ScoreSheet
from squad_job.evaluation.scoring import Score

NEVER_ANSWERING = "never answering"  # a key beside the scores
# Characters of context on each side of an answer. The more answers there are, the fewer each gets.
_MAX_MARGIN, _MIN_MARGIN, _TOTAL_MARGIN = 400, 40, 2_000_000
_ANSWER_LENGTHS, _CONTEXT_LENGTHS = (1, 2, 3, 5, 10, 20), (1, 100, 150, 250, 500, 2000)  # where each bucket starts
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
_FIGURES = {"Exact match": "exact", "F1": "f1", "F1, answerable": "HasAns_f1", "F1, unanswerable": "NoAns_f1"}
_FIGURES |= {"F1 of never answering": NEVER_ANSWERING, "BLEU-4": "bleu_4", "ROUGE-L": "rouge_l"}
_FIGURES |= {"Span F1, exact": "span_exact_f1", "Span F1, overlap": "span_overlap_f1", "AUPR": "aupr"}
_FIGURES |= {"Retrieval recall": "retrieval_recall"}
_QUESTION_WORD = re.compile(r"\b(how many|how much|what|which|who|when|where|why|how)(?:m|se)?\b")
Line = tuple[str, str, dict[str, float | None]]  # CSS classes, a label, and texts with confidences. "" is "no answer"


@dataclass(frozen=True)
class ScoredAnswer:
    """One question as the report shows it: its answers beside the true ones, in their context."""

    example: Example
    answers: Sequence[Answer]  # For "no answer": empty, or one with no text whose confidence is then shown.
    score: Score
    language: str

    @property
    def answer_words(self) -> int:
        return max(count_words(self.example.answers[0].text), 1) if self.example.answers else 0

    @property
    def question_word(self) -> str:
        found = _QUESTION_WORD.search(self.example.question.lower())
        return found[1] if found else "other"

    @property
    def outcome(self) -> str:
        if self.score.exact:
            return "right"
        if not self.example.answers:
            return "answered the unanswerable"
        if not any(answer.text for answer in self.answers):
            return "gave no answer"
        return "partly right" if self.score.f1 else "wrong answer"

    @property
    def lines(self) -> list[Line]:
        given = {answer.text: answer.confidence for answer in self.answers}
        truths = dict.fromkeys(truth.text for truth in self.example.answers)
        return [("predicted", "Predicted", given or {"": None}), ("true", "True", truths or {"": None})]

    @property
    def sources(self) -> list[str]:
        """Names the documents and pages of the answers that come from a collection."""
        found = (each for each in self.answers if each.document)
        return list(dict.fromkeys(f"{each.document}{f', page {each.page}' if each.page else ''}" for each in found))

    @property
    def truths_shown(self) -> Sequence[Span]:
        return [*filter(None, [self.example.target])]

    def context_pieces(self, around: int) -> Iterator[tuple[str, str]]:
        """Yields the context within `around` characters of the spans, in pieces, each with its CSS classes."""
        context = self.example.context
        predicted = [answer for answer in self.answers if answer.lies_in(context)]
        spans = {"predicted": _character_ranges(predicted), "true": _character_ranges(self.truths_shown)}
        places = [place for own in spans.values() for place in own]
        visible = [
            range(max(place.start - around, 0), min(place.stop + around, len(context)))
            for place in places or [range(around)]
        ]
        edges = {0, len(context), *(edge for each in (*places, *visible) for edge in (each.start, each.stop))}
        for start, end in pairwise(sorted(edges)):
            text = context[start:end] if any(start in stretch for stretch in visible) else " … "
            yield text, " ".join(name for name, own in spans.items() if any(start in place for place in own))


def _character_ranges(answers: Sequence[Answer | Span]) -> list[range]:
    return [range(each.start, each.start + len(each.text)) for each in answers if each.start is not None]


def render_report(
    answers: Sequence[ScoredAnswer],
    sheet: ScoreSheet,
    scores: dict[str, float],
    reliability: Reliability | None,
    curve: Sequence[tuple[float, Score]],
    threshold: float,
    warnings: Sequence[str] = (),
    intervals: Mapping[str, tuple[float, float]] | None = None,
    verdict: str | None = None,
) -> str:
    """Returns the page's HTML. `curve` has the scores at each null threshold, and `threshold` is the one in use."""
    wrong = sorted((each for each in answers if not each.score.exact), key=lambda each: each.score.f1)
    right = [each for each in answers if each.score.exact]
    groupings: dict[str, Callable[[ScoredAnswer], tuple[int, str]]] = {
        "Question word": lambda each: (each.question_word == "other", each.question_word),
        "Answer length (words)": lambda each: _bucket(each.answer_words, _ANSWER_LENGTHS),
        "Context length (words)": lambda each: _bucket(count_words(each.example.context), _CONTEXT_LENGTHS),
    }
    return _TEMPLATES.get_template("report.html").render(
        total=len(answers),
        questions=count_of(len(answers), "question"),
        origin=sheet.origin,
        span_threshold=scores["span_threshold"] if sheet.multi_span else None,
        contexts=len(set(sheet.contexts)),
        figures={label: (scores[key], (intervals or {}).get(key)) for label, key in _FIGURES.items() if key in scores},
        reliability=reliability,
        fewest_answers=FEWEST_ANSWERS,
        warnings=warnings,
        verdict=verdict,
        tables={title: _rows(answers, group_of) for title, group_of in groupings.items()},
        curve=[(odds, score.f1) for odds, score in curve],
        threshold=threshold,
        wrong_count=len(wrong),
        listed=[(each, _context_margin(len(group))) for group in (wrong, right) for each in group],
    )


def _context_margin(count: int) -> int:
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
