"""Runs a model on one batch of windows at a time. `run_windows` shares a whole set's batches among the ranks."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from squad_job.config.groups import RunnerSettings
from squad_job.config.paths import prefix_of, sagemaker_root
from squad_job.data.windows import Batcher
from squad_job.tasks.base import Inference, Outcome


class Runner:
    """Runs a task's `Inference`. It is all that an ONNX export needs, and `TensorFlowRunner` adds compilation."""

    def __init__(self, inference: Inference, batch_size: int, *, precision: str, threads: int, bar: bool) -> None:
        self.inference, self.precision, self.shows_bar = inference, precision, bar
        self.thread_count, self.threads = threads, ThreadPoolExecutor(threads, "evaluation")
        self._batch_size = batch_size

    @property
    def validates_as_it_answers(self) -> bool:
        """Whether one forward pass gives both the held-out loss and the answers."""
        return self.inference.validate is self.inference.answer

    def batcher_for(self, windows: Any, cpu_batch_tokens: float) -> Batcher:
        """Gets ready for these windows, and returns their batcher. A CPU's batch may be limited to so many tokens."""
        return self.inference.batcher(windows, self._batch_size)

    def run(self, batch: Any, *, answering: bool) -> Outcome:
        """Returns what the answers are decoded from, or else only the batch's loss and metrics."""
        return self.inference.answer(batch) if answering else self.inference.validate(batch)


def shows_bars(settings: RunnerSettings) -> bool:
    """Tells whether to draw progress bars. On SageMaker they are off, as its log shows each redrawing as a line."""
    return not settings.disable_tqdm and not prefix_of(settings).absolute().is_relative_to(sagemaker_root())
