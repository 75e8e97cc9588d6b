"""Tells one rank's trackers and callbacks what happens."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, TypeVar

from squad_job.errors import InputError, first_line
from squad_job.runtime.secrets import without_secrets
from squad_job.tracking.base import Callback, RunState, Tracker, held_out_scores

log = logging.getLogger(__name__)

Event = Callable[[Callback, RunState], object]
C = TypeVar("C", bound=Callback)


class Callbacks:
    """Holds the trackers and a caller's `own` callbacks, by the names under which checkpoints keep their states.

    A callback that raises fails the run. A tracker that does is dropped with a warning, as checkpoints hold its logs.
    """

    def __init__(self, trackers: Mapping[str, Tracker], own: Sequence[Callback] = ()) -> None:
        self._trackers = dict(trackers)
        self._own: dict[str, Callback] = {}
        self._enlisted: set[str] = set()
        self.around_own: Callable[[], AbstractContextManager[None]] = nullcontext  # while a caller's code runs
        for callback in own:
            if not isinstance(callback, Callback):
                raise InputError(
                    f"{callback!r} is not a Callback. Pass an instance of a subclass of squad_job.Callback."
                )
            name = type(callback).__qualname__
            self._own[f"{name}#{sum(key.startswith(f'{name}#') for key in self._own)}"] = callback

    @property
    def can_steer(self) -> bool:
        """Whether any callback may request a save, an evaluation or a stop. Trackers never do."""
        return bool(self._own)

    def listen_to(self, event: str) -> bool:
        """Tells whether any of a caller's callbacks overrides the method of that name."""
        methods = (getattr(callback, event) for callback in self._own.values())
        return any(getattr(method, "__func__", None) is not getattr(Callback, event) for method in methods)

    def require_reachable(self) -> None:
        for tracker in self._trackers.values():
            tracker.require_reachable()

    def rewinder(self) -> Callable[[], None]:
        """Returns a function that gives a caller's callbacks their present states again, for another run."""
        states = [(callback, deepcopy(callback.state_dict())) for callback in self._own.values()]

        def rewind() -> None:
            for callback, state in states:
                if callback.state_dict() != state:
                    callback.load_state_dict(deepcopy(state))

        return rewind

    def enlist(self, states: dict[str, Any], *, with_trackers: bool) -> list[Callback]:
        """Starts to tell the callbacks of the run. Returns those that are new to it, having loaded their `states`."""
        wanted = (self._trackers if with_trackers else {}) | self._own
        new = {name: callback for name, callback in wanted.items() if name not in self._enlisted}
        with self.around_own():
            for name in filter(states.__contains__, new):
                new[name].load_state_dict(states[name])
        self._enlisted |= new.keys()
        return list(new.values())

    def end(self, run: RunState, *, with_trackers: bool) -> None:
        """Calls `on_train_end`, and waits until the trackers have sent their reports."""
        trackers = list(self._in_the_run(self._trackers).values())
        if not with_trackers:
            self._trackers.clear()
        try:
            self.notify(lambda callback, run: callback.on_train_end(run), run)
        finally:
            for tracker in trackers:
                tracker.wait_until_sent()

    def notify(self, event: Event, run: RunState) -> None:
        for name, tracker in self._in_the_run(self._trackers).items():
            try:
                event(tracker, run)
            except Exception as error:
                log.warning("%s stops reporting until the run is resumed: %s", name, without_secrets(first_line(error)))
                del self._trackers[name]
        with self.around_own():
            for callback in self._in_the_run(self._own).values():
                event(callback, run)

    def states(self, *, only_trackers: bool = False) -> dict[str, Any]:
        named = self._in_the_run(self._trackers | ({} if only_trackers else self._own))
        return {name: state for name, callback in named.items() if (state := callback.state_dict()) is not None}

    def _in_the_run(self, callbacks: Mapping[str, C]) -> dict[str, C]:
        return {name: callback for name, callback in callbacks.items() if name in self._enlisted}


def step_ended(callback: Callback, run: RunState) -> None:
    callback.on_step_end(run)


def events_of_a_log(tags: dict[str, float]) -> list[Event]:
    scores = held_out_scores(tags)
    events: list[Event] = [lambda callback, run: callback.on_log(run, dict(tags))]
    return [*events, lambda callback, run: callback.on_evaluate(run, dict(scores))] if scores else events
