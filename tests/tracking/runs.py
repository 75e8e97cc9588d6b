"""Drives trackers as the loop does, with no model."""

from types import SimpleNamespace

from squad_job.config import Config
from squad_job.runs.checkpoints.progress import Log
from squad_job.tracking.base import RunState
from squad_job.training.callbacks import Callbacks


def logs(*losses, first=1):
    return [Log(step, 1e9 + step, {"train_loss": loss}) for step, loss in enumerate(losses, first)]


class Driver:
    def __init__(self, trackers, folder, name="run", history=(), model_config=None, **settings):
        self.trackers, self.callbacks = trackers, Callbacks(trackers)
        described = SimpleNamespace(to_dict=lambda: model_config or {})
        self.run = RunState(
            name, Config(**settings), folder, folder, 9, len(history), history=list(history), _model_config=described
        )
        self.callbacks.enlist({}, with_trackers=True)
        self.callbacks.notify(lambda callback, run: callback.on_train_begin(run), self.run)

    def log(self, entries):
        for entry in entries:
            self.run.step = entry.step
            self.run.history.append(entry)
            self.callbacks.notify(lambda callback, run, tags=entry.tags: callback.on_log(run, tags), self.run)
        return self

    def end(self, status="finished"):
        self.run.status = status
        self.callbacks.end(self.run, with_trackers=True)
