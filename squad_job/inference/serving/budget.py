"""Counts the work that a call asks for, before any window is made, and refuses a call that asks for too much."""

from collections.abc import Iterator
from dataclasses import dataclass

from squad_job.errors import InputError
from squad_job.inference.answering import AnsweringModel
from squad_job.inference.predictor import Call, in_callers_terms
from squad_job.tasks.base import Task

# Attention's cost grows with the square of a window's length, and outweighs the rest from about this many tokens.
_QUADRATIC_FROM = 4096
# A large overlap repeats each token in hundreds of windows. That is refused unless the total is small.
_MAX_REPEATS, _CHEAP_TOKENS = 20, 50_000
# For a model with no maximum length, such as T5, which holds a whole window's attention scores in memory.
_LONGEST_UNLIMITED_WINDOW = 2048


class OverBudget(InputError):
    """A call asks for more work than the server does for one request."""


@dataclass(frozen=True)
class Work:
    text_tokens: int  # in the questions, each with its context
    tokens: int  # that the model would process


def work_within(max_tokens: int, model: AnsweringModel, call: Call) -> int:
    """Returns the tokens that the model would process for this call, or raises `OverBudget`."""
    with in_callers_terms():
        task = model.task_with(call.changes)
    longest = model.source.longest_window or max(model.task_with(()).settings.max_seq_length, _LONGEST_UNLIMITED_WINDOW)
    if task.settings.max_seq_length > longest:
        raise OverBudget(f"max_seq_len is past this server's limit of {longest:,} (--max_seq_length). Lower it.")
    work = count_work(task, call)
    if task.family == "extractive" and work.tokens > max(_MAX_REPEATS * work.text_tokens, _CHEAP_TOKENS):
        raise OverBudget(
            f"The windows would hold {work.tokens:,} tokens, past the budget of {_MAX_REPEATS} for each of the "
            f"text's {work.text_tokens:,}. Lower doc_stride, which is the overlap between windows."
        )
    if work.tokens > max_tokens:
        raise OverBudget(
            f"The model would process {work.tokens:,} tokens, past the budget of {max_tokens:,} (--max_tokens). "
            "Send less text in each request."
        )
    return work.tokens


def count_work(task: Task, call: Call) -> Work:
    """Tokenizes the call's texts, and counts what their windows would hold."""
    pairs = [(example.question.strip(), example.context) for example in call.examples]
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    lengths = dict(zip(texts, map(len, task.source.encoder.ids(texts)), strict=True))
    sizes = [(lengths[question], lengths[context]) for question, context in pairs]
    count = _span_tokens if task.family == "extractive" else _generation_tokens
    return Work(sum(map(sum, sizes)), sum(count(task, sizes)))


def _span_tokens(task: Task, sizes: list[tuple[int, int]]) -> Iterator[int]:
    settings = task.settings
    for question, context in sizes:
        taken = task.source.encoder.frame.size + min(question, settings.max_query_length)
        step = settings.max_seq_length - taken - settings.doc_stride
        if step > 0:  # Otherwise making the windows fails at once, with the fix.
            full_windows = max(context - settings.doc_stride - 1, 0) // step
            last = taken + context - full_windows * step
            yield full_windows * _cost(settings.max_seq_length) + _cost(last)


def _generation_tokens(task: Task, sizes: list[tuple[int, int]]) -> Iterator[int]:
    """Counts a prompt and its longest answer once for each beam, as each keeps its own keys and values."""
    settings = task.settings
    (template,) = task.source.encoder.ids([task.source.wrapping.prompt(str(settings.prompt_template))])
    for question, context in sizes:
        yield settings.num_beams * _cost(len(template) + question + context + settings.max_new_tokens)


def _cost(window_length: int) -> int:
    return window_length * max(window_length, _QUADRATIC_FROM) // _QUADRATIC_FROM
