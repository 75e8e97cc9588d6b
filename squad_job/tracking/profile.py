"""`--profile_steps`: a trace of some steps, for TensorBoard's Profile tab."""

import logging

import tensorflow as tf

from squad_job.tracking.base import RunState, Tracker

log = logging.getLogger(__name__)


class ProfileTracker(Tracker):
    def __init__(self) -> None:
        self._step_trace: tf.profiler.experimental.Trace | None = None

    def on_train_begin(self, run: RunState) -> None:
        self._folder = str(run.logging_dir)
        self._first, self._last = map(int, str(run.config.profile_steps).split(":"))
        if self._first > run.total_steps or self._last <= run.step:
            log.warning("--profile_steps is outside steps %d to %d, which remain", run.step + 1, run.total_steps)
        self.on_step_end(run)

    def on_step_end(self, run: RunState) -> None:
        if not self._first <= run.step + 1 <= self._last:
            self.on_train_end(run)
            return
        if self._step_trace is None:
            tf.profiler.experimental.start(self._folder)
        else:
            self._step_trace.__exit__(None, None, None)
        self._step_trace = tf.profiler.experimental.Trace("train", step_num=run.step + 1, _r=1).__enter__()

    def on_train_end(self, run: RunState) -> None:
        if self._step_trace is not None:
            self._step_trace.__exit__(None, None, None)
            self._step_trace = None
            tf.profiler.experimental.stop()
            log.info("The profile is in %s. TensorBoard needs the extra 'profile' to show it", self._folder)
