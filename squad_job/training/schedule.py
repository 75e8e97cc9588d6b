"""Computes a run's length, and the learning rate of each of its updates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from squad_job.config.groups import DEFAULT_EPOCHS, DEFAULT_WARMUP_RATIO, LengthSettings, ScheduleSettings
from squad_job.errors import InputError

OwnSchedule = Callable[[int], Any]  # from an update's number to its learning rate


@dataclass(frozen=True)
class Schedule:
    """Linear warmup, then a decay. A caller's `own` schedule takes the place of both."""

    total_steps: int
    warmup_steps: int
    peak: float
    end: float
    power: float
    shape: str
    own: OwnSchedule | None

    @classmethod
    def of(
        cls, settings: ScheduleSettings, *, window_count: int, global_batch: int, own: OwnSchedule | None = None
    ) -> "Schedule":
        total = steps_of(settings, window_count, global_batch)
        is_unset = settings.warmup_ratio is None and settings.warmup_steps is None
        ratio = DEFAULT_WARMUP_RATIO if is_unset else settings.warmup_ratio
        warmup = _round_up(ratio * total) if ratio else settings.warmup_steps or 0
        if warmup > total:
            raise InputError(
                f"--warmup_steps is {warmup}, but the run has only {total} steps. Lower it, or use --warmup_ratio."
            )
        if settings.warmup_steps is None:
            warmup = min(warmup, total - 1)  # Update 0 of a warmup has the rate 0, which would waste a one-step run.
        rates = (settings.learning_rate, settings.end_learning_rate)
        return cls(total, warmup, *rates, settings.poly_power, settings.lr_scheduler_type, own)

    def rate(self, update: int) -> float:
        if self.own:
            return float(self.own(update))
        if update < self.warmup_steps:
            return self.peak * update / self.warmup_steps
        remaining = (self.total_steps - update) / (self.total_steps - self.warmup_steps)
        shares = {"polynomial": remaining**self.power, "cosine": (1 - math.cos(math.pi * remaining)) / 2, "constant": 1}
        return (self.peak - self.end) * shares[self.shape] + self.end


def steps_of(settings: LengthSettings, window_count: float, global_batch: int) -> int:
    """Returns --total_steps, or else the steps that the epochs take."""
    epochs = settings.num_train_epochs or DEFAULT_EPOCHS
    return settings.total_steps or _round_up(epochs * window_count / global_batch)


def _round_up(value: float) -> int:
    return max(math.ceil(round(value, 6)), 1)  # 0.1 * 30 is a hair above 3.
