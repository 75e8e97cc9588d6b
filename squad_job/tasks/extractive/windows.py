"""Cuts examples into overlapping windows, labels them, and warns of answers that they cannot hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from squad_job.config.declaration import is_default
from squad_job.config.groups import TaskSettings, WindowSettings
from squad_job.data.examples import Example, Span, answers_by_question
from squad_job.data.tokens import Frame, TextEncoder
from squad_job.data.windows import NO_LABEL, WINDOW_ROW, Windows, percentile_99
from squad_job.errors import InputError


@dataclass(frozen=True)
class SpanWindowing:
    encoder: TextEncoder
    settings: WindowSettings
    windows_class: ClassVar[Any] = Windows

    @property
    def identity(self) -> list[object]:
        sizes = {each.name: getattr(self.settings, each.name) for each in fields(WindowSettings)}
        return [self.encoder.digest, vars(self.encoder.frame), sizes]

    def make(self, examples: Sequence[Example]) -> Windows:
        return make_windows(examples, self.encoder, self.settings)

    def wrap(self, arrays: dict[str, np.ndarray]) -> Windows:
        return self.windows_class(**arrays, frame=self.encoder.frame)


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
        position = encoder.frame.context_position(len(question))
        room = settings.max_seq_length - encoder.frame.size - len(question)
        window_starts = range(0, max(len(spans) - settings.doc_stride, 1), room - settings.doc_stride)
        found = [answer] if answer else []
        if answer and len(spans) > room:
            found += all_answer_tokens(example.answers, spans)
            if not any(at <= first and last < at + room for first, last in found for at in window_starts):
                in_no_window.append(number)
            found += all_answer_tokens(all_answers[example.context, example.question], spans)
        for first in window_starts:
            length = min(room, len(spans) - first)
            start = end = 0 if answer or example.unanswerable else NO_LABEL  # 0 is CLS: no answer in this window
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


def long_answer_warning(lengths: np.ndarray, max_answer_length: int) -> str | None:
    if is_default(max_answer_length):  # Nobody gave it, so it would have been raised if it were too low.
        return None
    lengths = lengths[lengths > 0]
    too_long = np.count_nonzero(lengths > max_answer_length)
    if too_long <= 0.01 * len(lengths):
        return None
    enough = percentile_99(lengths.tolist())
    return (
        f"{too_long / len(lengths):.1%} of the answers are longer than --max_answer_length {max_answer_length}, so "
        f"they can never be predicted. Use --max_answer_length {enough}."
    )


def window_warnings(windows: Windows, settings: TaskSettings) -> Iterator[str]:
    if too_long := long_answer_warning(windows.answer_lengths, settings.max_answer_length):
        yield too_long
    if unfit := len(windows.answers_in_no_window):
        yield (
            f"{unfit} of {len(windows.answer_lengths)} have an answer that fits whole in no window. Raise --doc_stride "
            "or --max_seq_length."
        )
    yield from cut_question_warnings(windows, settings)
    if nearly_all := _nearly_all_negative(windows):
        yield f"{nearly_all}, so a model does well by never answering. Judge it by HasAns_f1."


def training_advice(examples: Sequence[Example], windows: Windows, settings: TaskSettings) -> Iterator[str]:
    """Suggests --negative_ratio or --multi_span, if the training data calls for it."""
    if settings.negative_ratio is None and (nearly_all := _nearly_all_negative(windows)):
        yield f"{nearly_all}. With --negative_ratio 3, say, an epoch skips most of those, and teaches more."
    answered = [] if settings.multi_span else list(filter(None, answers_by_question(examples).values()))
    if 2 * (several := sum(map(_has_separate_answers, answered))) > len(answered):
        yield (
            f"{several} of the {len(answered)} that are answered have several answers, with different texts at "
            "different places. Any one of them gets full marks. If all are wanted, pass --multi_span."
        )


def _has_separate_answers(answers: Sequence[Span]) -> bool:
    placed = sorted((each.start, each.text) for each in answers if each.start is not None)
    return any(start >= placed[0][0] + len(placed[0][1]) and text != placed[0][1] for start, text in placed[1:])


def cut_question_warnings(windows: Windows, settings: TaskSettings) -> Iterator[str]:
    if (cut := len(windows.cut_questions)) > 0.01 * (questions := len(windows.answer_lengths)):
        yield f"{cut} of {questions} are cut to --max_query_length {settings.max_query_length} tokens. Raise it."


def _nearly_all_negative(windows: Windows) -> str | None:
    negative, labelled = np.count_nonzero(windows.are_negative), np.count_nonzero(windows.rows["start"] != NO_LABEL)
    return f"nearly all windows hold no answer ({negative} of {labelled})" if negative > 0.9 * labelled else None
