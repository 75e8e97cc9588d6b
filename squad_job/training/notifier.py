"""Tells the callbacks what happens, and has all ranks act on what any one's callbacks ask for."""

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
        self._grants = {"save": agenda.want_save, "evaluation": agenda.want_evaluation, "stop": agenda.want_stop}
        # The ranks need not all have the same callbacks.
        needs = self._cluster.gather((self._callbacks.can_steer, self._callbacks.await_saves))
        self._confer, self.awaits_saves = map(any, zip(*needs, strict=True))
        self.state = RunState(
            *(places.run_name, bench.config, bench.load_model(), places.logging_dir, places.output_dir),
            total_steps=prepared.schedule.total_steps,
            rank=self._cluster.rank,
            history=self._progress.history,
            _shows_bars=bench.shows_bars,
            _step_graph=step_graph,
        )

    def __call__(self, event: Callable[[Callback, RunState], None]) -> None:
        state = self.state
        state.step = self._progress.step
        with self._throughput.held_up_by("logging"):
            try:
                self._callbacks.notify(lambda callback: event(callback, state))
            except Exception as error:
                self._confer_on({f"A callback on rank {state.rank} raised {error!r}."})
                raise
            requests = self._confer_on(state._requests)
        if failures := requests - self._grants.keys():
            raise JobError(min(failures))
        state._requests.clear()
        for request in requests:
            self._grants[request]()

    def end(self, scores: dict[str, float] | None = None, *, killed: bool = False) -> None:
        """With no collective, as the other ranks may have gone."""
        self.state.status = "killed" if killed else "failed" if scores is None else "finished"
        self.state.results = dict(scores or {})
        try:
            self._callbacks.notify(lambda callback: callback.on_train_end(self.state))
        finally:
            for tracker in self._trackers.values():
                tracker.wait_until_sent()

    def _confer_on(self, mine: set[str]) -> set[str]:
        return set().union(*self._cluster.gather(mine)) if self._confer else mine.copy()
