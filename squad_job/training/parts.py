"""What a Python caller can supply in place of the job's own parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from squad_job.training.callbacks import Callback


@dataclass(frozen=True)
class Parts:
    train_examples: Any = None
    eval_examples: Any = None
    optimizer: Any = None
    schedule: Callable[[int], Any] | None = None
    compute_loss: Callable[..., Any] | None = None
    compute_metrics: Callable[..., dict[str, float]] | None = None
    callbacks: Sequence[Callback] = ()
    # How strictly an earlier run of the same name must match.
    exact_match_only: bool = False  # Any other batch size or scoring setting makes it another run.
    may_change: frozenset[str] = field(default_factory=frozenset)  # as population-based training does in mid-run

    def course(self) -> dict[str, str | None]:
        """For the run's record. Code is known by its name alone, so an edit to it goes unnoticed."""
        return {name: _described(getattr(self, name)) for name in ("optimizer", "schedule", "compute_loss")}


def _described(part: Any) -> str | None:
    if part is None:
        return None
    name = getattr(part, "__qualname__", type(part).__qualname__)
    if not hasattr(part, "get_config"):
        return name
    settings = {key: value for key, value in part.get_config().items() if key != "jit_compile"}
    return f"{name}({', '.join(f'{key}={value}' for key, value in sorted(settings.items()))})"
