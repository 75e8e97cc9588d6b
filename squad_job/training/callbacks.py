"""The seam through which trackers watch a run. They live on rank 0."""

import importlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from squad_job.config import Config

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Log:
    step: int
    time: float
    tags: dict[str, float]


@dataclass(frozen=True)
class RunStart:
    run_name: str
    logging_dir: Path
    settings: dict[str, Any]
    step: int  # above 0 on a resume
    total_steps: int
    history: Sequence[Log]  # All that was logged up to `step`. Anything later that a tracker holds is void.
    shows_bars: bool


class Callback:
    def on_train_begin(self, start: RunStart) -> None:
        pass

    def on_step_end(self, step: int) -> None:
        pass

    def on_log(self, log: Log) -> None:
        pass

    def on_train_end(self) -> None:
        """Called however the run ends."""


def load_trackers(config: Config) -> list[Callback]:
    """Each module of `tracking` has a `Tracker`. They are found by name, so that training depends on none of them."""
    wanted = ("console", "jsonl", *config.report_to, "profile" if config.profile_steps else "none")
    names = dict.fromkeys(name for name in wanted if name != "none")
    return [importlib.import_module(f"squad_job.tracking.{name}").Tracker() for name in names]


class Callbacks:
    """Calls each callback in turn. One that cannot write warns once: the checkpoints hold the history too."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = list(callbacks)

    def notify(self, event: Callable[[Callback], None]) -> None:
        for callback in list(self._callbacks):
            try:
                event(callback)
            except OSError as error:
                _logger.warning("%s stops reporting until the run is resumed: %s", type(callback).__module__, error)
                self._callbacks.remove(callback)
