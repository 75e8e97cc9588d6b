"""What a Python caller can supply in place of the job's own parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from squad_job.training.callbacks import Callback
from squad_job.training.code_identity import described


@dataclass(frozen=True)
class Parts:
    train_examples: Any = None
    eval_examples: Any = None
    optimizer: Any = None
    schedule: Callable[[int], Any] | None = None
    compute_loss: Callable[..., Any] | None = None
    compute_metrics: Callable[..., dict[str, float]] | None = None
    callbacks: Sequence[Callback] = ()

    @cached_property
    def course(self) -> dict[str, str | None]:
        """For the run's record."""
        return {name: described(getattr(self, name)) for name in ("optimizer", "schedule", "compute_loss")}

    @cached_property
    def judging(self) -> dict[str, str | None]:
        return {"compute_metrics": described(self.compute_metrics)}
