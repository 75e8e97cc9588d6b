"""The seam through which trackers and a caller's own code watch a run, and steer it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from squad_job.config import Config
from squad_job.errors import InputError, first_line
from squad_job.secrets import without_secrets

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Log:
    step: int
    time: float
    tags: dict[str, float]


@dataclass
class RunState:
    """What a callback is given. Change it only through the `request_*` methods."""

    run_name: str
    config: Config
    model: Any
    logging_dir: Path
    output_dir: Path
    total_steps: int
    step: int = 0  # above 0 at the beginning of a resume
    rank: int = 0
    # All that has been logged up to `step`. Anything later that a tracker holds from before a resume is void.
    history: Sequence[Log] = ()
    status: Literal["running", "finished", "failed", "killed"] = "running"
    results: dict[str, float] = field(default_factory=dict)  # once finished: the content of eval_results.json
    # On rank 0, from the latest evaluation of the first set: id, question, answer, truths and f1 of each question.
    answers: Sequence[dict[str, Any]] = ()
    _requests: set[str] = field(default_factory=set)
    _shows_bars: bool = False
    _logs_may_lag: bool = False
    _step_graph: Callable[[], Any] = lambda: None
    _require_not_taken_over: Callable[[], None] = lambda: None

    def request_save(self) -> None:
        self._requests.add("save")

    def request_evaluation(self) -> None:
        self._requests.add("evaluation")

    def request_stop(self) -> None:
        """Ends training at this step. The run then finishes as usual: it is scored and exported."""
        self._requests.add("stop")


class Callback:
    """Runs on every rank. A request from any rank is obeyed by all, at the same step."""

    def on_train_begin(self, run: RunState) -> None:
        """Also at the beginning of each resume, after `load_state_dict`."""

    def on_step_end(self, run: RunState) -> None:
        """After each optimizer update."""

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        """With the tags of a new line of `metrics.jsonl`."""

    def on_evaluate(self, run: RunState, metrics: dict[str, float]) -> None:
        """With the `val_*` and `eval_*` tags that have just been measured."""

    def on_save(self, run: RunState, folder: Path) -> None:
        """Once the checkpoint is whole, on rank 0's disk."""

    def on_train_end(self, run: RunState) -> None:
        """However the run ends: see `run.status`. A finished run's outputs are already written."""

    def state_dict(self) -> Any:
        """Anything that JSON can hold. Rank 0's goes into each checkpoint."""

    def load_state_dict(self, state: Any) -> None:
        """On every rank, when the run resumes."""


class Callbacks:
    """A caller's callback that raises fails the run. A tracker that does warns once: checkpoints hold the history."""

    def __init__(self, trackers: Mapping[str, Callback], own: Sequence[Callback] = ()) -> None:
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

    def silence_trackers(self) -> None:
        self._trackers.clear()

    def notify(self, event: Callable[[Callback], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                event(tracker)
            except Exception as error:
                _logger.warning(
                    "%s stops reporting until the run is resumed: %s", name, without_secrets(first_line(error))
                )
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
