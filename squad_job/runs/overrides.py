"""What a Python caller can supply in place of the job's own parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from squad_job.runs.code_identity import described


@dataclass(frozen=True)
class UserOverrides:
    train_examples: Any = None
    eval_examples: Any = None
    optimizer: Any = None
    schedule: Callable[[int], Any] | None = None
    compute_loss: Callable[..., Any] | None = None
    compute_metrics: Callable[..., dict[str, float]] | None = None
    callbacks: Sequence[Any] = ()

    @property
    def has_code(self) -> bool:
        return any([self.optimizer, self.schedule, self.compute_loss, self.compute_metrics, self.callbacks])

    @cached_property
    def course(self) -> dict[str, str | None]:
        """For the run's record."""
        return {name: described(getattr(self, name)) for name in ("optimizer", "schedule", "compute_loss")}

    @cached_property
    def judging(self) -> dict[str, str | None]:
        return {"compute_metrics": described(self.compute_metrics)}
