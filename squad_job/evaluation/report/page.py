"""One self-contained page that shows where a model goes wrong. The template escapes all of the user's text."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jinja2

from squad_job.data.examples import Example
from squad_job.evaluation.confidence.reliability import FEWEST_ANSWERS, Reliability
from squad_job.evaluation.decoding import Answer
from squad_job.evaluation.languages import count_words
from squad_job.evaluation.marks import MarkSheet
from squad_job.evaluation.scoring import Marks, Rules, mark

NEVER_ANSWERING = "never answering"  # a key beside the scores
_MOST_WRONG_SHOWN = 5000
_CONTEXT_AROUND = 400  # characters
_QUESTION_WORD = re.compile(r"\b(how many|how much|what|which|who|when|where|why|how)(?:m|se)?\b")
_FIGURES = {"Exact match": "exact", "F1": "f1", "F1, answerable": "HasAns_f1", "F1, unanswerable": "NoAns_f1"}
_FIGURES |= {"F1 of never answering": NEVER_ANSWERING, "BLEU-4": "bleu_4", "ROUGE-L": "rouge_l"}


@dataclass(frozen=True)
class Marked:
    example: Example
    answer: Answer
    marks: Marks
    answer_words: int
    context_words: int

    @classmethod
    def of(cls, example: Example, answer: Answer, rules: Rules) -> "Marked":
        answer_words = max(count_words(example.answers[0].text), 1) if example.answers else 0
        return cls(example, answer, mark(example, answer.text, rules), answer_words, count_words(example.context))

    @property
    def question_word(self) -> str:
        found = _QUESTION_WORD.search(self.example.question.lower())
        return found[1] if found else "other"

    @property
    def mistake(self) -> str:
        if not self.example.answers:
            return "answered the unanswerable"
        return "gave no answer" if not self.answer.text else "partly right" if self.marks.f1 else "wrong answer"

    @property
    def context_pieces(self) -> Iterator[tuple[str, str]]:
        """The stretches of the context around the two spans, which may overlap. Each has the spans that it lies in."""
        context, truth, answer = self.example.context, self.example.target, self.answer
        spans = {}
        if answer.start is not None and answer.end is not None:
            spans["predicted"] = range(answer.start, answer.end)
        if truth and truth.start is not None:
            spans["true"] = range(truth.start, truth.start + len(truth.text))
        visible = [
            range(max(span.start - _CONTEXT_AROUND, 0), min(span.stop + _CONTEXT_AROUND, len(context)))
            for span in spans.values() or [range(_CONTEXT_AROUND)]
        ]
        edges = {0, len(context), *(edge for each in (*spans.values(), *visible) for edge in (each.start, each.stop))}
        for start, end in pairwise(sorted(edges)):
            text = context[start:end] if any(start in stretch for stretch in visible) else " … "
            yield text, " ".join(name for name, span in spans.items() if start in span)


def render_report(
    marked: Sequence[Marked],
    sheet: MarkSheet,
    scores: dict[str, float],
    reliability: Reliability | None,
    curve: Sequence[tuple[float, Marks]],
    threshold: float,
    warnings: Sequence[str] = (),
) -> str:
    wrong = sorted((each for each in marked if not each.marks.exact), key=lambda each: each.marks.f1)
    groupings: dict[str, Callable[[Marked], tuple[int, str]]] = {
        "Question word": lambda each: (each.question_word == "other", each.question_word),
        "Answer length (words)": lambda each: _bucket(each.answer_words, (1, 2, 3, 5, 10, 20)),
        "Context length (words)": lambda each: _bucket(each.context_words, (1, 100, 150, 250, 500, 2000)),
    }
    intervals = sheet.intervals()
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    return environment.get_template("report.html").render(
        total=len(marked),
        origin=sheet.origin,
        contexts=len(set(sheet.contexts)),
        figures={label: (scores[key], intervals.get(key)) for label, key in _FIGURES.items() if key in scores},
        reliability=reliability,
        fewest_answers=FEWEST_ANSWERS,
        warnings=warnings,
        tables={title: _rows(marked, group_of) for title, group_of in groupings.items()},
        curve=[(odds, marks.f1) for odds, marks in curve],
        threshold=threshold,
        wrong_count=len(wrong),
        shown=wrong[:: len(wrong) // (_MOST_WRONG_SHOWN + 1) + 1],  # An even sample keeps every kind of mistake.
    )


def _rows(marked: Sequence[Marked], group_of: Callable[[Marked], tuple[int, str]]) -> Iterator[tuple[Any, ...]]:
    """Each group's label, its count, its EM and its F1."""
    for (_, label), group in itertools.groupby(sorted(marked, key=group_of), group_of):
        marks = [each.marks for each in group]
        yield label, len(marks), *(100 * sum(column) / len(marks) for column in zip(*marks, strict=True))


def _bucket(count: int, firsts: Sequence[int]) -> tuple[int, str]:
    for first, beyond in pairwise(firsts):
        if first <= count < beyond:
            return first, str(first) if beyond == first + 1 else f"{first}–{beyond - 1}"
    return (firsts[-1], f"{firsts[-1]}+") if count else (0, "no answer")
