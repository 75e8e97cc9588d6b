"""How far a run has come: the part of a checkpoint that is not tensors."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from squad_job.training.callbacks import Log


@dataclass
class Progress:
    global_batch: int
    precision: str
    step: int = 0  # With the seed and the global batch, this is also the place in the data.
    reported_step: int = 0  # Behind `step` while that step's log and evaluation are still to do.
    best_step: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0
    loss_sum: float = 0.0
    loss_windows: float = 0.0
    runtime: float = 0.0
    # Of the steps that count towards the rates.
    timed_seconds: float = 0.0
    timed_windows: int = 0
    timed_tokens: int = 0
    last_step: list[float] = field(default_factory=list)  # windows, tokens, seconds
    chore_seconds: dict[str, float] = field(default_factory=dict)
    # Of rank 0's batches.
    slots: int = 0
    filled_slots: int = 0
    # Every log so far, so that a resume can restore the log files even on a new disk.
    history: list[Log] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        return replace(cls(**fields), history=[Log(**log) for log in fields["history"]])

    def judge(self, score: float, *, minimise: bool) -> bool:
        """Takes note of an evaluation, and returns whether it is a new best."""
        if self.best_score is None or (score < self.best_score if minimise else score > self.best_score):
            self.best_step, self.best_score, self.evaluations_since_best = self.step, score, 0
            return True
        self.evaluations_since_best += 1
        return False

    def forget_best(self) -> None:
        self.best_step, self.best_score, self.evaluations_since_best = None, None, 0

    def record(self, tags: dict[str, float]) -> Log:
        self.history.append(Log(self.step, time.time(), tags))
        return self.history[-1]
