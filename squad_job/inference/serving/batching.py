"""Answers the calls that are waiting together, on one thread. It never waits for more to come."""

import queue
import threading
from collections import defaultdict
from concurrent.futures import Future
from typing import Any, NamedTuple

from squad_job.inference.calls import Call
from squad_job.inference.one_model import Changes
from squad_job.inference.predictor import Predictor


class _Waiting(NamedTuple):
    call: Call
    reply: Future[Any]


class CallQueue:
    def __init__(self, predictor: Predictor, *, most_waiting: int, batch_size: int) -> None:
        self._predictor, self._batch_size = predictor, batch_size
        self._waiting: queue.Queue[_Waiting] = queue.Queue(most_waiting)
        threading.Thread(target=self._work, name="answering", daemon=True).start()

    def submit(self, call: Call) -> Future[Any]:
        """Raises `queue.Full` at once if there is no room."""
        waiting = _Waiting(call, Future())
        self._waiting.put_nowait(waiting)
        return waiting.reply

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get()]
            while sum(len(each.call.examples) for each in taken) < self._batch_size and not self._waiting.empty():
                taken.append(self._waiting.get())
            alike: dict[Changes, list[_Waiting]] = defaultdict(list)
            for each in taken:
                if each.reply.set_running_or_notify_cancel():
                    alike[each.call.changes].append(each)
            for group in alike.values():
                self._answer(group)

    def _answer(self, group: list[_Waiting]) -> None:
        examples = [example for each in group for example in each.call.examples]
        try:
            replies = iter(self._predictor._replies(examples, group[0].call.changes))
        except Exception as error:
            if len(group) == 1:
                group[0].reply.set_exception(error)
            else:  # One call's fault must not fail the others.
                for each in group:
                    self._answer([each])
            return
        for call, reply in group:
            own = [next(replies) for _ in call.examples]
            reply.set_result(own if call.is_list else own[0])
