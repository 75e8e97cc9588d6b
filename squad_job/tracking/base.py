"""The `Callback` base class, through which trackers and a caller's own code watch a run and steer it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from squad_job.config import Config
from squad_job.config.paths import PRIVATE
from squad_job.model.files.record import RECORD
from squad_job.runs.checkpoints.progress import Log
from squad_job.runtime.files import read_json
from squad_job.runtime.signals import Request


@dataclass
class RunState:
    """What a callback is given. Change it only through the `request_*` methods."""

    run_name: str
    config: Config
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
    _requests: Request = Request(0)  # noqa: RUF009
    _model_config: Any = None
    _get_model: Callable[[], Any] = lambda: None
    _shows_bars: bool = False
    _logs_may_lag: bool = False
    _step_graph: Callable[[], Any] = lambda: None
    _require_not_taken_over: Callable[[], None] = lambda: None

    @property
    def model(self) -> Any:
        """The transformers TensorFlow model, as trained so far."""
        return self._get_model()

    def request_save(self) -> None:
        self._requests |= Request.SAVE

    def request_evaluation(self) -> None:
        self._requests |= Request.EVALUATE

    def request_stop(self) -> None:
        """Ends training at this step. The run then finishes as usual: it is scored and exported."""
        self._requests |= Request.FINISH


class Callback:
    """Runs on every rank. A request from any rank is obeyed by all, at the same step."""

    def on_train_begin(self, run: RunState) -> None:
        """Called when training begins, and at each resume after `load_state_dict`."""

    def on_step_end(self, run: RunState) -> None:
        """Called after each optimizer update."""

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        """Called with the metrics of each new line of `metrics.jsonl`."""

    def on_evaluate(self, run: RunState, metrics: dict[str, float]) -> None:
        """Called with the `val_*` and `eval_*` metrics that have just been measured."""

    def on_save(self, run: RunState, folder: Path) -> None:
        """Called once the checkpoint is complete on rank 0's disk."""

    def on_train_end(self, run: RunState) -> None:
        """Called however the run ends: see `run.status`. A finished run's outputs are already written."""

    def state_dict(self) -> Any:
        """Returns any state that JSON can hold. Rank 0's goes into each checkpoint."""

    def load_state_dict(self, state: Any) -> None:
        """Restores that state on every rank, when the run resumes."""


class Tracker(Callback):
    """A callback on rank 0. Its constructor raises `InputError` if it is not installed or configured."""

    def require_reachable(self) -> None:
        """Checks the tracker's server before a new run. A resume goes on without the server rather than wait for it."""

    def wait_until_sent(self) -> None:
        """Waits for pending reports. It follows every tracker's `on_train_end`, so that they finish in parallel."""


def final_tags(run: RunState) -> dict[str, float]:
    """Returns the exported model's scores, which with --load_best_model_at_end are not the last step's."""
    return {f"final_{name}": run.results[name] for name in ("exact", "f1") if name in run.results}


def output_files(run: RunState) -> dict[str, Path]:
    """Returns a finished run's files, by their names in its folder, without the private ones."""
    names = (*read_json(run.output_dir / RECORD)["files"], RECORD)
    return {name: run.output_dir / name for name in names if not name.startswith(PRIVATE)}


def held_out_scores(tags: dict[str, float]) -> dict[str, float]:
    return {tag: value for tag, value in tags.items() if tag.startswith(("val_", "eval_"))}
