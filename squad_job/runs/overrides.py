"""Holds what a Python caller can supply in place of the job's own parts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# Where a Keras optimizer keeps the names and variables that `exclude_from_weight_decay` took. Its config lacks them.
SPARED_FROM_DECAY = ("_exclude_from_weight_decay_names", "_exclude_from_weight_decay")


@dataclass(frozen=True)
class UserOverrides:
    train_examples: Any = None
    eval_examples: Any = None
    optimizer: Any = None
    schedule: Callable[[int], Any] | None = None
    compute_loss: Callable[..., Any] | None = None
    compute_metrics: Callable[..., dict[str, float]] | None = None
    callbacks: Sequence[Any] = ()


def optimizer_config(optimizer: Any) -> dict[str, Any]:
    """Returns a Keras optimizer's config. A schedule, which need have no config, becomes the rate 0."""
    if schedule_of(optimizer) is None:
        return optimizer.get_config()
    plain = copy.copy(optimizer)
    vars(plain).update(_learning_rate=0.0)
    return plain.get_config()


def schedule_of(optimizer: Any) -> Callable[[int], Any] | None:
    """Returns a Keras optimizer's learning rate, if that is a schedule."""
    from tf_keras.optimizers.schedules import LearningRateSchedule

    rate = optimizer._learning_rate
    return rate if isinstance(rate, LearningRateSchedule) else None
