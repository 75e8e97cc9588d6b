"""Keeps one rank's copy of a model that answers, with the graphs that have been traced for it."""

import math
import threading
import uuid
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from squad_job.config import Config
from squad_job.data.shapes import LONG_WINDOW
from squad_job.inference.onnx.running import onnx_runner
from squad_job.inference.runner import Runner, shows_bars
from squad_job.model.source import Source
from squad_job.runtime import devices
from squad_job.tasks.base import task_class_of

if TYPE_CHECKING:  # An ONNX export answers without TensorFlow.
    from squad_job.model.weights import Model


class LoadedModel:
    """Loads the weights when a runner first needs them, unless it is given the `model`."""

    def __init__(self, source: Source, model: "Model | None" = None) -> None:
        self.source, self._model = source, model
        self.id = uuid.uuid4()  # tells other ranks whether rank 0 has gone on to another model
        # By the most tokens that they generate, and then by the longest window that they take.
        self._runners: dict[int, dict[float, Runner]] = defaultdict(dict)
        self._choosing_runner = threading.Lock()  # The server answers from two threads.

    def download(self, settings: Config) -> None:
        """Refuses a model that cannot answer here, and only then downloads its weights."""
        if self._model or self._runners:
            return
        if not self.source.is_onnx:
            devices.start_alone()
            from squad_job.inference.weights import require_can_answer

            require_can_answer(self.source, settings)
        self.source.download_weights()

    def runner_for(self, settings: Config) -> Runner:
        """Returns a runner that suits the resolved settings, and makes one if there is none. `download` comes first."""
        with self._choosing_runner:
            runners = self._runners[settings.max_new_tokens]
            if max(runners, default=0) < settings.max_seq_length:
                longest, runner = self._new_runner(settings, rounds_up=bool(runners))
                runners[longest] = runner
            return runners[min(longest for longest in runners if longest >= settings.max_seq_length)]

    def _new_runner(self, settings: Config, *, rounds_up: bool) -> tuple[float, Runner]:
        """Returns a runner with its longest window. That may be more than asked, as a trace takes seconds."""
        if self.source.is_onnx:
            return math.inf, onnx_runner(self.source.download_weights()[0], bar=shows_bars(settings))
        from squad_job.inference.tf_runner import TensorFlowRunner
        from squad_job.inference.weights import load_to_answer

        self._model = self._model or load_to_answer(self.source, settings)
        task = task_class_of(self.source, settings)(self.source, settings)
        execution = task.execution(settings, training=False)
        room = LONG_WINDOW if execution.batching == "flat" else 0  # Up to there, it costs nothing.
        if rounds_up:  # to a power of 2, for a caller who keeps asking for longer windows
            room = max(room, 1 << (execution.max_length - 1).bit_length())
        longest = max(execution.max_length, min(room, self.source.longest_window or room))
        execution = replace(execution, max_length=longest)
        return longest, TensorFlowRunner(task.inference(self._model, execution), execution, settings)
