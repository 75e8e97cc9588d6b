"""What a Python caller can supply in place of the job's own parts."""

import inspect
import numbers
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from squad_job.files import fingerprint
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
    is_trial: bool = False  # whose search has checked the trackers, and must not lose trials to their outage

    @cached_property
    def course(self) -> dict[str, str | None]:
        """For the run's record."""
        return {name: _described(getattr(self, name)) for name in ("optimizer", "schedule", "compute_loss")}

    @cached_property
    def judging(self) -> dict[str, str | None]:
        return {"compute_metrics": _described(self.compute_metrics)}


def _described(part: Any) -> str | None:
    if part is None:
        return None
    name = getattr(part, "__qualname__", type(part).__qualname__)
    if not hasattr(part, "get_config"):
        return f"{name} ({fingerprint(_essence(part))[:8]})"
    settings = {key: value for key, value in part.get_config().items() if key != "jit_compile"}
    return f"{name}({', '.join(f'{key}={value}' for key, value in sorted(settings.items()))})"


def _essence(code: Any) -> Any:
    """A function's own instructions, and the numbers and texts that it reads. What it calls is not followed."""
    if isinstance(code, partial):
        return [_essence(code.func), _plain([*code.args, *code.keywords.values()])]
    if isinstance(code, types.CodeType):
        inner = [_essence(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
        return [code.co_code.hex(), code.co_names, _plain(code.co_consts), inner]
    function = inspect.unwrap(getattr(code, "__func__", code))
    if not inspect.isfunction(function):
        return [type(code).__qualname__, _plain(getattr(code, "__dict__", {}).values())]
    seen = inspect.getclosurevars(function)
    return [
        _essence(function.__code__),
        _plain(
            [*seen.nonlocals.values(), *(v for _, v in sorted(seen.globals.items())), *(function.__defaults__ or ())]
        ),
    ]


def _plain(values: Iterable[Any]) -> list[str]:
    return [repr(value) for value in values if isinstance(value, numbers.Number | str)]
