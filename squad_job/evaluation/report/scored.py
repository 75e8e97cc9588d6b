"""One question as the report shows it: its answers beside the true ones, in their context."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from squad_job.data.examples import Example, Span
from squad_job.evaluation.decoding import Answer
from squad_job.evaluation.languages import count_words, normalised
from squad_job.evaluation.scoring import Score

_QUESTION_WORD = re.compile(r"\b(how many|how much|what|which|who|when|where|why|how)(?:m|se)?\b")


class Line(NamedTuple):
    style: str
    label: str
    texts: dict[str, float | None]  # each with its confidence. The empty text is "no answer"


@dataclass(frozen=True)
class ScoredAnswer:
    example: Example
    answers: Sequence[Answer]  # For "no answer": empty, or one with no text whose confidence is then shown.
    score: Score
    language: str

    @property
    def answer_words(self) -> int:
        return max(count_words(self.example.answers[0].text), 1) if self.example.answers else 0

    @property
    def context_words(self) -> int:
        return count_words(self.example.context)

    @property
    def question_word(self) -> str:
        found = _QUESTION_WORD.search(self.example.question.lower())
        return found[1] if found else "other"

    @property
    def outcome(self) -> str:
        return "right" if self.score.exact else self.mistake

    @property
    def mistake(self) -> str:
        if not self.example.answers:
            return "answered the unanswerable"
        if not any(answer.text for answer in self.answers):
            return "gave no answer"
        return "partly right" if self.score.f1 else "wrong answer"

    @property
    def lines(self) -> list[Line]:
        return [
            Line("predicted", "Predicted", _confidences(self.answers) or {"": None}),
            Line("true", "True", _texts(self.example.answers) or {"": None}),
        ]

    @property
    def truths_shown(self) -> Sequence[Span]:
        return [*filter(None, [self.example.target])]

    def context_pieces(self, around: int) -> Iterator[tuple[str, str]]:
        """Yields the context within `around` characters of the spans, in pieces, each with its CSS classes."""
        context = self.example.context
        spans = {"predicted": _places(self.answers), "true": _places(self.truths_shown)}
        places = [place for own in spans.values() for place in own]
        visible = [
            range(max(place.start - around, 0), min(place.stop + around, len(context)))
            for place in places or [range(around)]
        ]
        edges = {0, len(context), *(edge for each in (*places, *visible) for edge in (each.start, each.stop))}
        for start, end in pairwise(sorted(edges)):
            text = context[start:end] if any(start in stretch for stretch in visible) else " … "
            yield text, " ".join(name for name, own in spans.items() if any(start in place for place in own))


class ScoredAnswerSet(ScoredAnswer):
    """A --multi_span question, whose spans are shown as found, missed or spurious."""

    @property
    def mistake(self) -> str:
        return " and ".join(line.label.lower() for line in self.lines if line.label != "Found") + " spans"

    @property
    def lines(self) -> list[Line]:
        given, truths = _confidences(self.answers), _texts(self.example.answers)
        given.pop("", None)
        shared = {*(normalised(text, self.language) for text in given)} & {normalised(t, self.language) for t in truths}
        wrong = {text for text in (*given, *truths) if normalised(text, self.language) not in shared}
        lines = [
            Line("predicted true", "Found", {text: given[text] for text in given if text not in wrong}),
            Line("true", "Missed", {text: None for text in truths if text in wrong}),
            Line("predicted", "Spurious", {text: given[text] for text in given if text in wrong}),
        ]
        return [line for line in lines if line.texts] or [Line("predicted true", "Found", {"": None})]

    @property
    def truths_shown(self) -> Sequence[Span]:
        return self.example.answers


def _confidences(answers: Sequence[Answer]) -> dict[str, float | None]:
    return {answer.text: answer.confidence for answer in answers}


def _texts(truths: Sequence[Span]) -> dict[str, float | None]:
    return dict.fromkeys(truth.text for truth in truths)


def _places(answers: Sequence[Answer | Span]) -> list[range]:
    return [range(each.start, each.start + len(each.text)) for each in answers if each.start is not None]
