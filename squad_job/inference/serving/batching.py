"""Shares the model among requests. Short ones are batched together, and long ones take turns beside them."""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from squad_job.inference.answering import AnsweringModel, Changes
from squad_job.inference.predictor import Call, replies_to, warm_up
from squad_job.inference.run_windows import Pace, Workers
from squad_job.inference.serving.budget import work_within

_SHORT_TOKENS = 1024
_TURN_SECONDS, _CPU_BATCH_TOKENS = 0.1, 512
_LARGE_CHARACTERS = 50_000  # The tokenizer takes about 100 bytes a character, so larger calls are counted one by one.


class _Waiting(NamedTuple):
    call: Call
    reply: Future[Any]


class _FifoLock:
    """A lock that threads get in the order in which they ask for it."""

    def __init__(self) -> None:
        self._waiters: deque[int] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._changed:
            self._waiters.append(threading.get_ident())
            self._changed.wait_for(self._is_ours)
        try:
            yield
        finally:
            with self._changed:
                self._waiters.popleft()
                self._changed.notify_all()

    def yield_turn(self) -> None:
        """Lets the other waiting threads have the lock first, if this thread holds it."""
        with self._changed:
            if self._is_ours():
                self._waiters.rotate(-1)
                self._changed.notify_all()
                self._changed.wait_for(self._is_ours)

    def _is_ours(self) -> bool:
        return bool(self._waiters) and self._waiters[0] == threading.get_ident()


class CallQueue:
    """Runs calls on the model, at most two at once: a batch of short ones, and the long one whose turn it is."""

    def __init__(self, model: AnsweringModel, *, max_waiting: int, batch_size: int, max_tokens: int) -> None:
        self._model, self._batch_size, self._max_tokens = model, batch_size, max_tokens
        self._free_slots = threading.Semaphore(max_waiting + 1)
        self._counting_a_large_call = threading.Lock()
        self._short: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()
        self._long = _FifoLock()
        self._this_thread = threading.local()
        warm_up(model)
        model.workers = Workers(pace=Pace(self._before_round, _TURN_SECONDS, _CPU_BATCH_TOKENS))
        threading.Thread(target=self._answer_short_calls, name="short calls", daemon=True).start()

    def submit(self, call: Call) -> Future[Any]:
        """Queues a call, or raises `queue.Full`. Cancelling the future drops the call, even once it has begun."""
        if not self._free_slots.acquire(blocking=False):
            raise queue.Full
        waiting = _Waiting(call, Future())
        threading.Thread(target=self._route, args=[waiting], name="call", daemon=True).start()
        return waiting.reply

    def _route(self, waiting: _Waiting) -> None:
        characters = sum(len(each.question) + len(each.context) for each in waiting.call.examples)
        try:
            with self._counting_a_large_call if characters > _LARGE_CHARACTERS else nullcontext():
                _raise_if_cancelled([waiting])
                tokens = work_within(self._max_tokens, self._model, waiting.call)
        except Exception as error:
            self._finish(waiting, error)
            return
        if tokens <= _SHORT_TOKENS:
            self._short.put(waiting)
        else:
            with self._long.held():
                self._answer([waiting])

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
            replies = iter(replies_to(self._model, examples, group[0].call.changes))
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
        self._long.yield_turn()
        _raise_if_cancelled(self._this_thread.group)

    def _finish(self, waiting: _Waiting, outcome: Any) -> None:
        self._free_slots.release()
        with suppress(InvalidStateError):  # It was cancelled.
            (waiting.reply.set_exception if isinstance(outcome, Exception) else waiting.reply.set_result)(outcome)


def _raise_if_cancelled(group: list[_Waiting]) -> None:
    if all(each.reply.cancelled() for each in group):
        raise CancelledError
