"""Tells the callbacks what happens, and has all ranks agree on what any one's callbacks ask for."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from squad_job.errors import InputError, JobError, first_line
from squad_job.runs.run import RunLock
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.secrets import without_secrets
from squad_job.runtime.signals import Request
from squad_job.tracking.base import Callback, RunState, Tracker, held_out_scores

log = logging.getLogger(__name__)

Event = Callable[[Callback, RunState], object]
C = TypeVar("C", bound=Callback)


class Callbacks:
    """A caller's callback that raises fails the run. A tracker that does warns once: checkpoints hold the history."""

    def __init__(self, trackers: Mapping[str, Tracker], own: Sequence[Callback] = ()) -> None:
        self._trackers = dict(trackers)
        self._own: dict[str, Callback] = {}
        self._enlisted: set[str] = set()
        for callback in own:
            if not isinstance(callback, Callback):
                raise InputError(
                    f"{callback!r} is not a Callback. Pass an instance of a subclass of squad_job.Callback."
                )
            name = type(callback).__qualname__
            self._own[f"{name}#{sum(key.startswith(f'{name}#') for key in self._own)}"] = callback

    @property
    def can_steer(self) -> bool:
        """Trackers ask for nothing, so without a caller's callback the ranks need not confer."""
        return bool(self._own)

    def listen_to(self, event: str) -> bool:
        """Whether a caller's callback has that method."""
        methods = (getattr(callback, event) for callback in self._own.values())
        return any(getattr(method, "__func__", None) is not getattr(Callback, event) for method in methods)

    def require_reachable(self) -> None:
        for tracker in self._trackers.values():
            tracker.require_reachable()

    def enlist(self, states: dict[str, Any], *, with_trackers: bool) -> list[Callback]:
        """Only these are told of the run. Returns those that are new to it, which have loaded their `states`."""
        wanted = (self._trackers if with_trackers else {}) | self._own
        new = {name: callback for name, callback in wanted.items() if name not in self._enlisted}
        for name in filter(states.__contains__, new):
            new[name].load_state_dict(states[name])
        self._enlisted |= new.keys()
        return list(new.values())

    def end(self, run: RunState, *, with_trackers: bool) -> None:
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


class Notifier:
    """The callbacks of all ranks, which need not all have the same ones."""

    def __init__(self, callbacks: Callbacks, state: RunState, lock: RunLock, cluster: Cluster) -> None:
        self.callbacks, self.state, self._lock, self._cluster = callbacks, state, lock, cluster
        self._confers = self._confers_each_step = self.awaits_saves = False
        state._logs_may_lag = not callbacks.can_steer  # A caller's callback may read them.
        state._require_not_taken_over = lock.require_not_taken_over

    def enlist(self, states: dict[str, Any]) -> Event:
        """At the start, and after each change of ranks. Returns the event that begins the callbacks that are new."""
        callbacks, self.state.rank = self.callbacks, self._cluster.rank
        needs = (callbacks.can_steer, *map(callbacks.listen_to, ("on_step_end", "on_save")))
        self._confers, self._confers_each_step, self.awaits_saves = self._cluster.any(needs)
        new = list(map(id, callbacks.enlist(states, with_trackers=self._cluster.is_rank_zero)))
        return lambda callback, run: callback.on_train_begin(run) if id(callback) in new else None

    def tell_here(self, *events: Event) -> None:
        for event in events:
            self.callbacks.notify(event, self.state)

    def tell(self, *events: Event, each_step: bool = False) -> Request:
        """Returns what any rank's callbacks have asked for. If one of them fails, every rank does."""
        confers = self._confers_each_step if each_step else self._confers
        self._lock.require_not_taken_over()
        try:
            self.tell_here(*events)
        except Exception as error:
            if confers:
                Request.GIVE_UP.on_any_rank(self._cluster)
                self._cluster.gather(f"A callback on rank {self.state.rank} raised {error!r}.")
            raise
        if not confers:
            return Request(0)
        requests, self.state._requests = self.state._requests.on_any_rank(self._cluster), Request(0)
        if Request.GIVE_UP in requests:
            raise JobError(min(filter(None, self._cluster.gather(None))))
        return requests

    def end(self, status: Literal["finished", "failed", "killed"]) -> None:
        """With no collective, as the other ranks may have gone. A run that was taken over leaves the logs alone."""
        self.state.status = status
        self.callbacks.end(self.state, with_trackers=not self._lock.was_taken_over)
