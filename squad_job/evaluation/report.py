"""One self-contained page that shows where a model goes wrong. All of the user's text is escaped."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from itertools import pairwise
from string import Template

from squad_job.data.examples import Example
from squad_job.evaluation.decoding import Answer
from squad_job.evaluation.languages import count_words
from squad_job.evaluation.scoring import Marks, Rules, mark

NEVER_ANSWERING = "never answering"  # a key beside the scores
_MOST_WRONG_SHOWN = 5000
_CONTEXT_AROUND = 400  # characters
_QUESTION_WORD = re.compile(r"\b(how many|how much|what|which|who|when|where|why|how)(?:m|se)?\b")
_NO_ANSWER = "no answer"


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


def render_report(
    marked: Sequence[Marked],
    scores: dict[str, float],
    curve: Sequence[tuple[float, Marks]],
    threshold: float,
    warnings: Sequence[str] = (),
) -> str:
    wrong = sorted((each for each in marked if not each.marks.exact), key=lambda each: each.marks.f1)
    # An even sample, so that every kind of mistake is still there.
    shown = wrong[:: len(wrong) // (_MOST_WRONG_SHOWN + 1) + 1]
    tables = [
        _table("Question word", marked, lambda each: (each.question_word == "other", each.question_word)),
        _table("Answer length (words)", marked, lambda each: _bucket(each.answer_words, (1, 2, 3, 5, 10, 20))),
        _table(
            "Context length (words)", marked, lambda each: _bucket(each.context_words, (1, 100, 150, 250, 500, 2000))
        ),
    ]
    figures = {"Exact match": "exact", "F1": "f1", "F1, answerable": "HasAns_f1", "F1, unanswerable": "NoAns_f1"}
    figures |= {"F1 of never answering": NEVER_ANSWERING, "BLEU-4": "bleu_4", "ROUGE-L": "rouge_l"}
    return Template(files(__package__).joinpath("report.html").read_text("utf-8")).substitute(
        total=f"{len(marked):,}",
        figures="".join(
            f"<div><b>{scores[key]:.1f}</b>{label}</div>" for label, key in figures.items() if key in scores
        ),
        warnings="".join(f'<p class="warning"><b>Warning.</b> {escape(warning)}</p>' for warning in warnings),
        tables="".join(tables),
        curve=_curve(curve, threshold) if curve else "",
        sampled=f" An even sample of {len(shown):,} is listed." if len(shown) < len(wrong) else "",
        wrong_count=f"{len(wrong):,}",
        mistakes=_options(each.mistake for each in shown),
        words=_options(each.question_word for each in shown),
        wrong="\n".join(map(_wrong_answer, shown)),
    )


def _options(values: Iterable[str]) -> str:
    return "".join(f"<option>{value}</option>" for value in sorted(set(values)))


def _bucket(count: int, firsts: Sequence[int]) -> tuple[int, str]:
    for first, beyond in pairwise(firsts):
        if first <= count < beyond:
            return first, str(first) if beyond == first + 1 else f"{first}–{beyond - 1}"
    return (firsts[-1], f"{firsts[-1]}+") if count else (0, _NO_ANSWER)


def _table(title: str, marked: Sequence[Marked], group_of: Callable[[Marked], tuple[int, str]]) -> str:
    groups = defaultdict(list)
    for each in marked:
        groups[group_of(each)].append(each.marks)
    rows = []
    for (_, label), marks in sorted(groups.items()):
        exact, f1 = (100 * sum(column) / len(marks) for column in zip(*marks, strict=True))
        bar = f'<td class="bar"><i style="width:{f1:.0f}%"></i></td>'
        rows.append(f"<tr><th>{label}</th><td>{len(marks):,}</td><td>{exact:.1f}</td><td>{f1:.1f}</td>{bar}</tr>")
    head = f"<tr><th>{title}</th><th>Questions</th><th>EM</th><th>F1</th><th></th></tr>"
    return f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>"


def _curve(curve: Sequence[tuple[float, Marks]], threshold: float) -> str:
    best, best_marks = max(curve, key=lambda point: point[1].f1)
    left, right = min(curve[0][0], threshold) - 0.5, max(curve[-1][0], threshold) + 0.5
    low, high = min(marks.f1 for _, marks in curve) // 5 * 5, min(best_marks.f1 // 5 * 5 + 5, 100)
    low = min(low, high - 5)

    def x(odds: float) -> str:
        return f"{50 + 690 * (odds - left) / (right - left):.1f}"

    def y(f1: float) -> str:
        return f"{190 - 170 * (f1 - low) / (high - low):.1f}"

    points = sorted([*curve[:: len(curve) // 600 + 1], (best, best_marks), curve[-1]])
    path = f"M{x(left)} {y(curve[0][1].f1)}" + "".join(f"H{x(odds)}V{y(marks.f1)}" for odds, marks in points)
    levels = [low + (high - low) * n / 4 for n in range(5)]
    grid = "".join(
        f'<path class="grid" d="M50 {y(f1)}H740"/><text x="42" y="{y(f1)}" dy="4" text-anchor="end">{f1:.1f}</text>'
        for f1 in levels
    )
    ticks = "".join(
        f'<text x="{x(odds)}" y="210" text-anchor="middle">{odds:.1f}</text>'
        for odds in (left + (right - left) * n / 6 for n in range(7))
    )
    return (
        "<h2>F1 against the null threshold</h2>"
        f"<p>The best F1 is {best_marks.f1:.1f}, at {best:.2f} (the dot). The dashed line is the threshold in use, "
        f"{threshold:.2f}.</p>"
        f'<svg viewBox="0 0 760 220" role="img" aria-label="F1 against the null threshold">{grid}{ticks}'
        f'<path class="used" d="M{x(threshold)} 20V190"/><path class="line" d="{path}H{x(right)}"/>'
        f'<circle cx="{x(best)}" cy="{y(best_marks.f1)}" r="4"/></svg>'
    )


def _wrong_answer(each: Marked) -> str:
    example, answer = each.example, each.answer
    nothing = f"<i>{_NO_ANSWER}</i>"
    truths = " / ".join(f"<bdi>{escape(text)}</bdi>" for text in dict.fromkeys(a.text for a in example.answers))
    return (
        f'<article data-mistake="{each.mistake}" data-word="{each.question_word}">'
        f'<h3 dir="auto">{escape(example.question)}</h3>'
        f'<p class="facts">{escape(example.id)} · {each.mistake} · F1 {100 * each.marks.f1:.0f}</p>'
        f'<p><mark class="predicted">Predicted</mark> <bdi>{escape(answer.text) or nothing}</bdi></p>'
        f'<p><mark class="true">True</mark> {truths or nothing}</p>'
        f'<blockquote dir="auto">{_marked_context(example, answer)}</blockquote></article>'
    )


def _marked_context(example: Example, answer: Answer) -> str:
    """The stretches of the context around the two spans, which may overlap."""
    context, truth = example.context, example.target
    spans = {}
    if answer.start is not None and answer.end is not None:
        spans["predicted"] = range(answer.start, answer.end)
    if truth and truth.start is not None:
        spans["true"] = range(truth.start, truth.start + len(truth.text))
    visible = [
        range(max(span.start - _CONTEXT_AROUND, 0), min(span.stop + _CONTEXT_AROUND, len(context)))
        for span in spans.values() or [range(_CONTEXT_AROUND)]
    ]
    edges = {
        edge for stretch in (*spans.values(), *visible, range(len(context))) for edge in (stretch.start, stretch.stop)
    }
    pieces = []
    for start, end in pairwise(sorted(edges)):
        text = escape(context[start:end]) if any(start in stretch for stretch in visible) else " … "
        classes = " ".join(name for name, span in spans.items() if start in span)
        pieces.append(f'<mark class="{classes}">{text}</mark>' if classes else text)
    return "".join(pieces)
