"""Cuts examples into overlapping windows that fit the model, and labels them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from squad_job.config.groups import WindowSettings
from squad_job.data.examples import Example, Span, answers_by_question
from squad_job.data.tokens import Frame, TextEncoder
from squad_job.data.windows import NO_LABEL, WINDOW_ROW, Windows, context_position
from squad_job.errors import InputError


@dataclass(frozen=True)
class SpanWindowing:
    encoder: TextEncoder
    settings: WindowSettings
    arrays: ClassVar[Sequence[str]] = (
        "tokens",
        "spans",
        "rows",
        "answer_lengths",
        "answers_in_no_window",
        "cut_questions",
    )

    @property
    def identity(self) -> list[object]:
        sizes = {each.name: getattr(self.settings, each.name) for each in fields(WindowSettings)}
        return [self.encoder.digest, vars(self.encoder.frame), sizes]

    def make(self, examples: Sequence[Example]) -> Windows:
        return make_windows(examples, self.encoder, self.settings)

    def wrap(self, arrays: dict[str, np.ndarray]) -> Windows:
        return Windows(**arrays, frame=self.encoder.frame)


def make_windows(examples: Sequence[Example], encoder: TextEncoder, settings: WindowSettings) -> Windows:
    """Tokenizes examples into sliding windows. Each is labelled with the first answer that it holds whole."""
    whole_questions = list(encoder.ids([example.question.strip() for example in examples]))
    questions = [ids[: settings.max_query_length] for ids in whole_questions]
    _require_room(examples, questions, encoder.frame, settings)

    texts = list(dict.fromkeys(example.context for example in examples))
    contexts = list(encoder.ids_and_spans(texts))
    context_numbers = {text: number for number, text in enumerate(texts)}
    pieces = [ids for ids, _ in contexts] + questions
    firsts = np.cumsum([0] + [len(piece) for piece in pieces]).tolist()

    rows: list[tuple[int, ...]] = []
    in_no_window, all_answers = [], answers_by_question(examples)
    answer_lengths = np.zeros(len(examples), np.int32)
    for number, (example, question) in enumerate(zip(examples, questions, strict=True)):
        context = context_numbers[example.context]
        spans = contexts[context][1]
        answer = _answer_tokens(example.target, spans)
        answer_lengths[number] = answer[1] - answer[0] + 1 if answer else 0
        position = context_position(encoder.frame, len(question))
        room = settings.max_seq_length - encoder.frame.size - len(question)
        edges = range(0, max(len(spans) - settings.doc_stride, 1), room - settings.doc_stride)
        found = [answer] if answer else []
        if answer and len(spans) > room:
            found += all_answer_tokens(example.answers, spans)
            if not any(edge <= first and last < edge + room for first, last in found for edge in edges):
                in_no_window.append(number)
            found += all_answer_tokens(all_answers[example.context, example.question], spans)
        for first in edges:
            length = min(room, len(spans) - first)
            start = end = 0 if answer or example.unanswerable else NO_LABEL
            for held in found:
                if first <= held[0] and held[1] < first + length:
                    start, end = held[0] - first + position, held[1] - first + position
                    break
            question_first = firsts[len(contexts) + number]
            rows.append((number, question_first, len(question), firsts[context] + first, length, start, end))

    return Windows(
        tokens=np.concatenate(pieces),
        spans=np.concatenate([spans for _, spans in contexts]),
        rows=np.array(rows, WINDOW_ROW),
        answer_lengths=answer_lengths,
        answers_in_no_window=np.array(in_no_window, np.int64),
        cut_questions=np.flatnonzero([len(ids) > settings.max_query_length for ids in whole_questions]),
        frame=encoder.frame,
    )


def all_answer_tokens(answers: Sequence[Span], spans: np.ndarray) -> list[tuple[int, int]]:
    return [tokens for answer in answers if (tokens := _answer_tokens(answer, spans))]


def _answer_tokens(answer: Span | None, spans: np.ndarray) -> tuple[int, int] | None:
    """Returns the first and last token that share a character with the answer."""
    if answer is None or answer.start is None:
        return None
    starts, ends = spans[:, 0], spans[:, 1]
    (touching,) = ((starts < answer.start + len(answer.text)) & (ends > answer.start) & (starts < ends)).nonzero()
    return (int(touching[0]), int(touching[-1])) if len(touching) else None


def _require_room(
    examples: Sequence[Example], questions: list[np.ndarray], frame: Frame, settings: WindowSettings
) -> None:
    longest = max(range(len(questions)), key=lambda number: len(questions[number]))
    taken = frame.size + len(questions[longest])
    room = settings.max_seq_length - taken
    if room <= settings.doc_stride:
        smaller_overlap = f"lower --doc_stride to about {room // 3}, " if room > 0 else ""
        raise InputError(
            f"--doc_stride {settings.doc_stride} (the overlap between windows) leaves no room: question "
            f"{examples[longest].id} and the special tokens take {taken} of --max_seq_length "
            f"{settings.max_seq_length}. To fix it, {smaller_overlap}raise --max_seq_length or lower "
            "--max_query_length."
        )
