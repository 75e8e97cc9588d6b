"""Tells the callbacks what happens, and has all ranks agree on what any one's callbacks ask for."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from squad_job.errors import InputError, JobError, first_line
from squad_job.runs.run import RunLock
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.secrets import without_secrets
from squad_job.runtime.signals import Request
from squad_job.tracking.base import Callback, RunState, Tracker

log = logging.getLogger(__name__)


class Callbacks:
    """A caller's callback that raises fails the run. A tracker that does warns once: checkpoints hold the history."""

    def __init__(self, trackers: Mapping[str, Tracker], own: Sequence[Callback] = ()) -> None:
        self._trackers = dict(trackers)
        self._own: dict[str, Callback] = {}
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

    def end(self, run: RunState, *, with_trackers: bool) -> None:
        trackers = list(self._trackers.values())
        if not with_trackers:
            self._trackers.clear()
        try:
            self.notify(lambda callback: callback.on_train_end(run))
        finally:
            for tracker in trackers:
                tracker.wait_until_sent()

    def notify(self, event: Callable[[Callback], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                event(tracker)
            except Exception as error:
                log.warning("%s stops reporting until the run is resumed: %s", name, without_secrets(first_line(error)))
                del self._trackers[name]
        for callback in self._own.values():
            event(callback)

    def states(self) -> dict[str, Any]:
        named = self._trackers | self._own
        return {name: state for name, callback in named.items() if (state := callback.state_dict()) is not None}

    def load_states(self, states: dict[str, Any]) -> None:
        for name, callback in (self._trackers | self._own).items():
            if name in states:
                callback.load_state_dict(states[name])


Event = Callable[[Callback, RunState], None]


class Notifier:
    """The callbacks of all ranks, which need not all have the same ones."""

    def __init__(self, callbacks: Callbacks, state: RunState, lock: RunLock, cluster: Cluster) -> None:
        self.callbacks, self.state, self._lock, self._cluster = callbacks, state, lock, cluster
        needs = (callbacks.can_steer, *map(callbacks.listen_to, ("on_step_end", "on_save")))
        self._confers, self._confers_each_step, self.awaits_saves = cluster.any(needs)
        state._logs_may_lag = not callbacks.can_steer  # A caller's callback may read them.
        state._require_not_taken_over = lock.require_not_taken_over

    def tell(self, event: Event, *, each_step: bool = False) -> Request:
        """Returns what any rank's callbacks have asked for. If one of them fails, every rank does."""
        confers = self._confers_each_step if each_step else self._confers
        self._lock.require_not_taken_over()
        try:
            self.callbacks.notify(lambda callback: event(callback, self.state))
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
