"""Shares the model among requests. Short ones are batched, long ones take turns, and one over budget is refused."""

import queue
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from squad_job.data.documents.collection import Collection
from squad_job.errors import InputError
from squad_job.inference.answering import AnsweringModel, Changes
from squad_job.inference.predictor import Call, characters_of, in_callers_terms, replies_to, warm_up
from squad_job.inference.retrieval import put_to, to_read
from squad_job.inference.run_windows import Pace, Workers
from squad_job.tasks.base import LONGEST_UNLIMITED_WINDOW, Task

_SHORT_TOKENS = 1024
_TURN_SECONDS, _CPU_BATCH_TOKENS = 0.1, 512
_LARGE_CHARACTERS = 50_000  # The tokenizer takes about 100 bytes a character, so larger calls are counted one by one.
# Attention's cost grows with the square of a window's length, and outweighs the rest from about this many tokens.
_QUADRATIC_FROM = 4096
# A large overlap repeats each token in hundreds of windows. That is refused unless the total is small.
_MAX_REPEATS, _CHEAP_TOKENS = 20, 50_000
_CHARACTERS_A_TOKEN = 10  # more than any real text has. Past this, a collection's passages are not even tokenized.


class OverBudget(InputError):
    """A call asks for more work than the server does for one request."""


class _Waiting(NamedTuple):
    call: Call
    reply: Future[Any]


class CallQueue:
    """Runs calls on the model, at most two at once: a batch of short ones, and the long one whose turn it is."""

    def __init__(
        self, model: AnsweringModel, collection: Collection | None = None, *, max_waiting: int, max_tokens: int
    ) -> None:
        self.model, self.collection, self._max_tokens = model, collection, max_tokens
        self._batch_size = model.asked.per_device_eval_batch_size
        self._slots: queue.Queue[None] = queue.Queue(max_waiting + 1)  # an item for each call that is not finished
        self._counting_a_large_call = threading.Lock()
        self._short: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()
        self._lining_up, self._last_turn = threading.Lock(), threading.Event()  # A turn's event is set as it ends.
        self._last_turn.set()
        self._this_thread = threading.local()  # the `group` that it is answering, and a long call's `turn`
        warm_up(model)
        model.workers = Workers(pace=Pace(self._before_round, _TURN_SECONDS, _CPU_BATCH_TOKENS))
        threading.Thread(target=self._answer_short_calls, name="short calls", daemon=True).start()

    @property
    def length(self) -> int:
        return self._slots.qsize()

    def submit(self, call: Call) -> Future[Any]:
        """Queues a call, or raises `queue.Full`. Cancelling the future drops the call, even once it has begun."""
        self._slots.put_nowait(None)
        waiting = _Waiting(call, Future())
        threading.Thread(target=self._route, args=[waiting], name="call", daemon=True).start()
        return waiting.reply

    def _route(self, waiting: _Waiting) -> None:
        """Counts a call's tokens, and then queues it with the short calls, or answers it in turns with the long."""
        try:
            waiting = waiting._replace(call=self._with_passages(waiting))
            with self._counting_a_large_call if waiting.call.characters > _LARGE_CHARACTERS else nullcontext():
                _raise_if_cancelled([waiting])
                tokens = work_within(self._max_tokens, self.model, waiting.call)
        except Exception as error:
            self._finish(waiting, error)
            return
        if tokens <= _SHORT_TOKENS:
            self._short.put(waiting)
            return
        self._wait_for_turn()
        try:
            self._answer([waiting])
        finally:
            self._this_thread.turn.set()

    def _with_passages(self, waiting: _Waiting) -> Call:
        """Retrieves passages for the questions that have no context, and stops as soon as they are too many."""
        call, examples, characters = waiting.call, [], 0
        if self.collection is None:
            return call
        for example in call.examples:
            _raise_if_cancelled([waiting])
            count = call.passages_to_read(self.model.asked)
            examples.append(example if example.context else put_to(self.collection, example, count))
            characters += characters_of(examples[-1])
            if characters > _CHARACTERS_A_TOKEN * self._max_tokens:
                raise OverBudget(
                    f"The passages to read are past the budget of {self._max_tokens:,} tokens (--max_tokens). Send "
                    "fewer questions in each request, or set retrieve to a small number."
                )
        return replace(call, examples=examples)

    def _wait_for_turn(self) -> None:
        """Waits until every long call that asked earlier has had its turn. A plain lock would keep no such order."""
        self._this_thread.turn = threading.Event()
        with self._lining_up:
            earlier, self._last_turn = self._last_turn, self._this_thread.turn
        earlier.wait()

    def _answer_short_calls(self) -> None:
        """Batches the short calls that are already waiting, and never waits for more to come."""
        while True:
            taken = [self._short.get()]
            while sum(len(each.call.examples) for each in taken) < self._batch_size and not self._short.empty():
                taken.append(self._short.get())
            by_settings: dict[Changes, list[_Waiting]] = defaultdict(list)
            for each in taken:
                if each.reply.cancelled():
                    self._finish(each, None)
                else:
                    by_settings[each.call.changes].append(each)
            for group in by_settings.values():
                self._answer(group)

    def _answer(self, group: list[_Waiting]) -> None:
        examples = [example for each in group for example in each.call.examples]
        self._this_thread.group = group
        try:
            _raise_if_cancelled(group)
            replies = iter(replies_to(self.model, examples, group[0].call.changes))
        except Exception as error:
            if len(group) == 1:
                self._finish(group[0], error)
            else:  # One call's fault must not fail the others.
                for each in group:
                    self._answer([each])
            return
        for each in group:
            own = [next(replies) for _ in each.call.examples]
            self._finish(each, own if each.call.is_list else own[0])

    def _before_round(self) -> None:
        if turn := getattr(self._this_thread, "turn", None):
            turn.set()
            self._wait_for_turn()
        _raise_if_cancelled(self._this_thread.group)

    def _finish(self, waiting: _Waiting, outcome: Any) -> None:
        self._slots.get_nowait()
        with suppress(InvalidStateError):  # It was cancelled.
            (waiting.reply.set_exception if isinstance(outcome, Exception) else waiting.reply.set_result)(outcome)


def _raise_if_cancelled(group: list[_Waiting]) -> None:
    if all(each.reply.cancelled() for each in group):
        raise CancelledError


def work_within(max_tokens: int, model: AnsweringModel, call: Call) -> int:
    """Returns the tokens that the model would process for this call, or raises `OverBudget`."""
    with in_callers_terms():
        task = model.task_with(call.changes)
    longest = model.source.longest_window or max(model.task_with(()).settings.max_seq_length, LONGEST_UNLIMITED_WINDOW)
    if task.settings.max_seq_length > longest:
        raise OverBudget(f"max_seq_len is past this server's limit of {longest:,} (--max_seq_length). Lower it.")
    text_tokens, tokens = count_tokens(task, call)
    if task.family == "extractive" and tokens > max(_MAX_REPEATS * text_tokens, _CHEAP_TOKENS):
        raise OverBudget(
            f"The windows would hold {tokens:,} tokens, past the budget of {_MAX_REPEATS} for each of the "
            f"text's {text_tokens:,}. Lower doc_stride, which is the overlap between windows."
        )
    if tokens > max_tokens:
        raise OverBudget(
            f"The model would process {tokens:,} tokens, past the budget of {max_tokens:,} (--max_tokens). "
            "Send less text in each request."
        )
    return tokens


def count_tokens(task: Task, call: Call) -> tuple[int, int]:
    """Counts the tokens in the call's texts, and those that their windows would hold, without making any window."""
    pairs = [(example.question.strip(), example.context) for each in call.examples for example in to_read(each)]
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    lengths = dict(zip(texts, map(len, task.source.encoder.ids(texts)), strict=True))
    sizes = [(lengths[question], lengths[context]) for question, context in pairs]
    count = _span_tokens if task.family == "extractive" else _generation_tokens
    return sum(map(sum, sizes)), sum(count(task, sizes))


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
