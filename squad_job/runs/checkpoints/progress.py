"""Holds a run's training state: the part of a checkpoint that is not tensors."""

import copy
import itertools
import json
import time
from dataclasses import dataclass, field, replace
from typing import Any

from squad_job.errors import InputError


@dataclass(frozen=True)
class Log:
    step: int
    time: float
    tags: dict[str, float]


@dataclass
class Progress:
    global_batch: int
    precision: str
    step: int = 0  # With the seed and the global batch, this is also the place in the data.
    # What callbacks have asked for, and hold.
    stop_requested: bool = False
    evaluation_requested_at: int | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    evaluations_since_best: int = 0
    loss_sum: float = 0.0
    loss_terms: float = 0.0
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
    # Of an elastic run: for each change, its `step`, the names that `left` and `joined`, and the `seconds` lost.
    rank_changes: list[dict[str, Any]] = field(default_factory=list)
    # Every log so far, so that a resume can restore the log files even on a new disk.
    history: list[Log] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        return replace(cls(**fields), history=[Log(**log) for log in fields["history"]])

    def adopt(self, other: "Progress") -> None:
        """Takes another's values in place, as other parts hold this object and its history."""
        self.history[:] = other.history
        vars(self).update(vars(other), history=self.history)

    def copy(self) -> "Progress":
        """Copies one level deep, as the items of its lists and dicts are replaced and never changed."""
        return Progress(**{name: copy.copy(value) for name, value in vars(self).items()})

    def is_new_best(self, score: float, *, minimise: bool) -> bool:
        return self.best_score is None or (score < self.best_score if minimise else score > self.best_score)

    def note_evaluation(self, score: float, *, is_best: bool) -> None:
        if is_best:
            self.best_step, self.best_score, self.evaluations_since_best = self.step, score, 0
        else:
            self.evaluations_since_best += 1

    def forget_best(self) -> None:
        self.best_step, self.best_score, self.evaluations_since_best = None, None, 0

    def record(self, tags: dict[str, float]) -> None:
        self.history.append(Log(self.step, time.time(), tags))

    def tags_of_this_step(self) -> set[str]:
        latest = itertools.takewhile(lambda log: log.step == self.step, reversed(self.history))
        return {tag for log in latest for tag in log.tags}

    def take_callback_states(self, states: dict[str, Any]) -> None:
        """Stores the callbacks' states. That of a callback which this resume lacks is kept for a later one."""
        for name, state in states.items():
            try:
                self.callbacks[name] = json.loads(json.dumps(state))
            except (TypeError, ValueError) as error:
                raise InputError(f"The state_dict of {name} is not JSON ({error}). Return plain values.") from None
