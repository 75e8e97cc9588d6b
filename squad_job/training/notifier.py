"""Tells the callbacks what happens, and has all ranks act on what any one's callbacks ask for."""

import itertools
from collections.abc import Callable
from typing import Any

from squad_job.errors import JobError
from squad_job.training.agenda import Agenda
from squad_job.training.callbacks import Callback, RunState
from squad_job.training.preparation import Prepared
from squad_job.training.throughput import Throughput


class Notifier:
    def __init__(
        self, prepared: Prepared, agenda: Agenda, throughput: Throughput, step_graph: Callable[[], Any]
    ) -> None:
        bench, places = prepared.bench, prepared.places
        self._cluster, self._progress, self._throughput = bench.cluster, prepared.progress, throughput
        self._callbacks, self._trackers = prepared.callbacks, prepared.trackers
        self._run = prepared.run
        self._grants = {"save": agenda.want_save, "evaluation": agenda.want_evaluation, "stop": agenda.want_stop}
        # The ranks need not all have the same callbacks.
        needs = (self._callbacks.can_steer, *map(self._callbacks.listen_to, ("on_step_end", "on_save")))
        self._confer, self._confer_each_step, self.awaits_saves = self._cluster.any(needs)
        self.state = RunState(
            *(places.run_name, prepared.config, bench.load_model(), places.logging_dir, places.output_dir),
            total_steps=prepared.schedule.total_steps,
            rank=self._cluster.rank,
            history=self._progress.history,
            _shows_bars=bench.shows_bars,
            _logs_may_lag=not self._callbacks.can_steer,  # A caller's callback may read them.
            _step_graph=step_graph,
            _require_not_taken_over=prepared.run.require_not_taken_over,
        )

    def __call__(self, event: Callable[[Callback, RunState], None]) -> None:
        self._notify(event, confer=self._confer)

    def step_ended(self) -> None:
        self._notify(lambda callback, run: callback.on_step_end(run), confer=self._confer_each_step)

    def end(self, scores: dict[str, float] | None = None, *, killed: bool = False) -> None:
        """With no collective, as the other ranks may have gone."""
        self.state.status = "killed" if killed else "failed" if scores is None else "finished"
        self.state.results = dict(scores or {})
        if self._run.was_taken_over:  # The logs are its successor's.
            self._callbacks.silence_trackers()
        try:
            self._callbacks.notify(lambda callback: callback.on_train_end(self.state))
        finally:
            for tracker in self._trackers.values():
                tracker.wait_until_sent()

    def _notify(self, event: Callable[[Callback, RunState], None], *, confer: bool) -> None:
        state = self.state
        state.step = self._progress.step
        with self._throughput.held_up_by("logging"):
            self._run.require_not_taken_over()
            try:
                self._callbacks.notify(lambda callback: event(callback, state))
            except Exception as error:
                if confer:
                    self._confer_on(f"A callback on rank {state.rank} raised {error!r}.")
                raise
            if confer and (failure := self._confer_on(None)):
                raise JobError(failure)

    def _confer_on(self, failure: str | None) -> str | None:
        """Grants every rank's requests, and returns any rank's failure."""
        mine, self.state._requests = self.state._requests, set()
        failed, *asked = self._cluster.any([bool(failure), *(request in mine for request in self._grants)])
        if failed:
            return min(filter(None, self._cluster.gather(failure)))
        for grant in itertools.compress(self._grants.values(), asked):
            grant()
        return None
