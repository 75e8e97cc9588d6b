"""A progress bar, or log lines where a bar would be noise."""

import logging

from tqdm import tqdm

from squad_job.runtime.log import progress_bar
from squad_job.tracking.base import RunState, Tracker, held_out_scores

_logger = logging.getLogger(__name__)
_ON_THE_BAR = {"Loss": "train_loss", "Acc": "train_acc", "EM": "train_exact", "F1": "train_f1"}


class ConsoleTracker(Tracker):
    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def on_train_begin(self, run: RunState) -> None:
        if run._shows_bars:
            self._bar = progress_bar("Training", total=run.total_steps, initial=run.step, unit="step")

    def on_step_end(self, run: RunState) -> None:
        if self._bar is not None:
            self._bar.update(run.step - self._bar.n)

    def on_log(self, run: RunState, metrics: dict[str, float]) -> None:
        tags = metrics
        if self._bar is not None:
            if "train_loss" in tags:
                shown = {label: f"{tags[tag]:.3f}" for label, tag in _ON_THE_BAR.items() if tag in tags}
                self._bar.set_postfix(shown, refresh=False)
            tags = held_out_scores(tags)
        if tags:
            _logger.info("step=%d %s", run.step, " ".join(f"{tag}={value:.5g}" for tag, value in tags.items()))

    def on_train_end(self, run: RunState) -> None:
        if self._bar is not None:
            self._bar.close()
