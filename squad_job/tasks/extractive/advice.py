"""Warns of answers that a model cannot learn or find. Each warning continues "Among the questions, "."""

from collections.abc import Iterator, Sequence

import numpy as np

from squad_job.config.declaration import is_default
from squad_job.config.groups import TaskSettings
from squad_job.data.examples import Example, Span, answers_by_question
from squad_job.data.windows import NO_LABEL, Windows

_NEARLY_ALL = 0.9


def percentile_99(values: list[int]) -> int:
    """Returns the least value that at most 1% exceed, or 0 if there are none."""
    return sorted(values)[-(len(values) // 100) - 1] if values else 0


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
    """Names the flags that would suit this data."""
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
    return (
        f"nearly all windows hold no answer ({negative} of {labelled})" if negative > _NEARLY_ALL * labelled else None
    )
