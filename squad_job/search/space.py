"""Reads the search space: the settings that a search varies, and the values that each may take."""

import math
import random
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from squad_job.config import Config
from squad_job.config.declaration import is_list, value_type
from squad_job.config.given import setting_named
from squad_job.config.groups import DEPENDENTS, RIVALS
from squad_job.config.paths import FOLDER_SETTINGS
from squad_job.errors import InputError

PER_TRIAL_SETTINGS = ("run_name", *FOLDER_SETTINGS)
_FIELDS = {declared.name: declared for declared in fields(Config)}


@dataclass(frozen=True)
class Choice:
    values: list[Any]

    def draw(self, generator: random.Random) -> Any:
        return generator.choice(self.values)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool

    def draw(self, generator: random.Random) -> float:
        low, high = (self.low - 0.5, self.high + 0.5) if self.whole else (self.low, self.high)
        value = math.exp(generator.uniform(math.log(low), math.log(high))) if self.log else generator.uniform(low, high)
        return self.nearest(value)

    def nearest(self, value: float) -> float:
        return min(max(round(value) if self.whole else value, self.low), self.high)


Space = dict[str, Choice | Range]


def rivals_of(names: Collection[str]) -> set[str]:
    """Returns the names, and those of the settings that conflict with them, as epochs do with total steps."""
    return {*names, *(name for pair in RIVALS if set(pair) & set(names) for name in pair)}


def _default_space(rate: float) -> dict[str, Any]:
    """Its learning rates go from a third of the model's default `rate` to nearly seven times that."""
    low, high = (float(f"{each * rate / Config.learning_rate:.2g}") for each in (1e-5, 2e-4))
    return {
        "learning_rate": {"low": low, "high": high, "log": True},
        "per_gpu_batch_size": [4, 8, 16, 32],
        "num_train_epochs": [1, 2, 3, 4],
        "warmup_ratio": {"low": 0, "high": 0.2},
    }


def read_space(given: Any, fixed: Collection[str], rate: float = Config.learning_rate) -> Space:
    """Checks the `given` space. With none, it uses the default space, less the settings that the user has `fixed`."""
    if given is None:
        settled = rivals_of(fixed) | ({"per_gpu_batch_size"} if "global_batch_size" in fixed else set())
        given = {name: values for name, values in _default_space(rate).items() if name not in settled}
    if not isinstance(given, dict) or not given:
        raise InputError(
            "The search has no setting to vary. Give --space a file such as `learning_rate: [2e-5, 5e-5]`."
        )
    named = {setting_named(str(key), "The search space"): values for key, values in given.items()}
    space = {name: _dimension(name, values) for name, values in named.items()}
    for first, second in RIVALS:
        if first in space and second in space:
            raise InputError(f"The search space has {first} and {second}, which set the same thing. Keep one.")
    return space


def _dimension(name: str, values: Any) -> Choice | Range:
    declared = _FIELDS[name]
    if name in PER_TRIAL_SETTINGS or declared.metadata["role"] == "action":
        raise InputError(f"The search space has {name}, which the search itself sets for each trial. Leave it out.")
    if isinstance(values, list) and values:
        return Choice([_checked(name, value) for value in values])
    is_number = value_type(declared) in (int, float) and not is_list(declared)
    if not (is_number and isinstance(values, dict) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}):
        ranges = ", or a range such as {low: 1, high: 8, log: true}" if is_number else ""
        raise InputError(f"In the search space, {name} is {values!r}. Give a list of values{ranges}.")
    low, high = _checked(name, values["low"]), _checked(name, values["high"])
    log = _checked("eager", values.get("log", False))  # Any boolean setting would do to parse it.
    if not (isinstance(low, int | float) and isinstance(high, int | float)) or low >= high or (log and low <= 0):
        raise InputError(f"In the search space, {name} needs a low below its high, and above 0 on a log scale.")
    return Range(low, high, log, whole=value_type(declared) is int)


def _checked(name: str, value: Any) -> Any:
    """Parses a value as `Config` would. Checks against other settings are left to each trial, which knows those."""
    loose: dict[str, Any] = {"learning_rate": 1e9} if name == "end_learning_rate" else {}
    loose |= {switch: 1 for switch, dependents in DEPENDENTS.items() if name in dependents}
    try:
        parsed = getattr(Config(**loose | {name: value}), name)
    except InputError as error:
        raise InputError(f"In the search space: {error}") from None
    return list(parsed) if isinstance(parsed, tuple) else parsed
