"""`--profile_steps`: a trace of some steps, for TensorBoard's Profile tab."""

import logging

import tensorflow as tf

from squad_job.training.callbacks import Callback, RunStart

log = logging.getLogger(__name__)


class Tracker(Callback):
    def __init__(self) -> None:
        self._step_trace: tf.profiler.experimental.Trace | None = None

    def on_train_begin(self, start: RunStart) -> None:
        self._folder = str(start.logging_dir)
        self._first, self._last = map(int, start.settings["profile_steps"].split(":"))
        if self._first > start.total_steps or self._last <= start.step:
            log.warning("--profile_steps is outside steps %d to %d, which remain", start.step + 1, start.total_steps)
        self.on_step_end(start.step)

    def on_step_end(self, step: int) -> None:
        if not self._first <= step + 1 <= self._last:
            self.on_train_end()
            return
        if self._step_trace is None:
            tf.profiler.experimental.start(self._folder)
        else:
            self._step_trace.__exit__(None, None, None)
        self._step_trace = tf.profiler.experimental.Trace("train", step_num=step + 1, _r=1).__enter__()

    def on_train_end(self) -> None:
        if self._step_trace is not None:
            self._step_trace.__exit__(None, None, None)
            self._step_trace = None
            tf.profiler.experimental.stop()
            log.info("The profile is in %s. TensorBoard needs the extra 'profile' to show it", self._folder)
