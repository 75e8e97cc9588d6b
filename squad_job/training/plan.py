"""A run's arithmetic: its length, its learning rate, its batches, and what is due at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from squad_job.config import Config, with_length_defaults
from squad_job.errors import InputError

_FEWEST_EVALUATIONS = 5


@dataclass(frozen=True)
class Schedule:
    """Linear warmup, then a decay. A caller's `own` schedule takes the place of both."""

    total_steps: int
    warmup_steps: int
    peak: float
    end: float
    power: float
    shape: str
    own: Callable[[int], Any] | None

    @classmethod
    def of(
        cls, config: Config, *, window_count: int, global_batch: int, own: Callable[[int], Any] | None = None
    ) -> "Schedule":
        config = with_length_defaults(config)
        total = steps_of(config, window_count, global_batch)
        warmup = _round_up(config.warmup_ratio * total) if config.warmup_ratio else config.warmup_steps or 0
        if warmup > total:
            raise InputError(
                f"--warmup_steps is {warmup}, but the run has only {total} steps. Lower it, or use --warmup_ratio."
            )
        if config.warmup_steps is None:
            warmup = min(warmup, total - 1)  # Update 0 of a warmup has the rate 0, which would waste a one-step run.
        rates = (config.learning_rate, config.end_learning_rate)
        return cls(total, warmup, *rates, config.poly_power, config.lr_scheduler_type, own)

    def rate(self, update: int) -> float:
        if self.own:
            return float(self.own(update))
        if update < self.warmup_steps:
            return self.peak * update / self.warmup_steps
        remaining = (self.total_steps - update) / (self.total_steps - self.warmup_steps)
        shares = {"polynomial": remaining**self.power, "cosine": (1 - math.cos(math.pi * remaining)) / 2, "constant": 1}
        return (self.peak - self.end) * shares[self.shape] + self.end


def steps_of(config: Config, window_count: float, global_batch: int) -> int:
    config = with_length_defaults(config)
    return config.total_steps or _round_up((config.num_train_epochs or 0) * window_count / global_batch)


def _round_up(value: float) -> int:
    return max(math.ceil(round(value, 6)), 1)  # 0.1 * 30 is a hair above 3.


@dataclass(frozen=True)
class BatchSplit:
    """How the ranks share one update's windows."""

    ranks: int
    batch_size: int
    accumulation: int

    @classmethod
    def of(cls, config: Config, ranks: int) -> "BatchSplit":
        return cls(ranks, config.per_gpu_batch_size, config.gradient_accumulation_steps)

    @property
    def global_batch(self) -> int:
        return self.ranks * self.batch_size * self.accumulation

    def keeping(self, global_batch: int) -> "BatchSplit":
        """The split of another global batch, in passes no larger than this one's."""
        share, left_over = divmod(global_batch, self.ranks)
        if left_over:
            usable = ", ".join(str(n) for n in range(1, global_batch + 1) if global_batch % n == 0)
            raise InputError(
                f"The run's global batch of {global_batch} windows cannot be shared equally by {self.ranks} ranks. "
                f"Resume on one of these numbers of ranks: {usable}. Or pass --restart to start again."
            )
        batch_size = max(size for size in range(1, self.batch_size + 1) if share % size == 0)
        return BatchSplit(self.ranks, batch_size, share // batch_size)

    def out_of_memory_advice(self) -> str:
        if self.batch_size == 1:
            return "It is down to one window a pass: lower --max_seq_length, or choose a smaller model."
        smaller = BatchSplit(self.ranks, self.batch_size // 2, 1).keeping(self.global_batch)
        return (
            f"Run again with --per_gpu_batch_size {smaller.batch_size} --gradient_accumulation_steps "
            f"{smaller.accumulation}: the global batch stays {self.global_batch}, so it is the same run."
        )

    def __str__(self) -> str:
        return (
            f"a global batch of {self.global_batch} windows "
            f"(ranks {self.ranks} x batch {self.batch_size} x accumulation {self.accumulation})"
        )


@dataclass(frozen=True)
class Due:
    log: bool = True
    validate: bool = True
    evaluate: bool = True
    save: bool = True

    def __bool__(self) -> bool:
        return self.log or self.validate or self.evaluate or self.save


@dataclass(frozen=True)
class Cadence:
    """Frequencies in steps. 0 means only at the end."""

    log: int
    validate: int
    evaluate: int
    save: int

    @classmethod
    def of(cls, config: Config, total_steps: int | None = None) -> "Cadence":
        """A run that scores steer gets more of them, if its length would leave it too few to act on."""
        validate, evaluate = config.validate_frequency or 0, config.evaluate_frequency or 0
        if config.early_stopping_patience or config.load_best_model_at_end:
            if not (validate or evaluate):
                raise InputError(
                    "--early_stopping_patience and --load_best_model_at_end need evaluations during the run. "
                    "Set --evaluate_frequency."
                )
            validate, evaluate = validate or evaluate, evaluate or validate
            every = cls(0, validate, evaluate, 0).of_metric(config.metric_for_best_model)
            patience = config.early_stopping_patience or 0
            was_chosen = (validate, evaluate) != (Config.validate_frequency,) * 2 or bool(config.evaluate_frequency)
            if total_steps and every * (1 if was_chosen else patience + 1) >= total_steps:
                often = max(total_steps // max(_FEWEST_EVALUATIONS, 2 * patience + 2), 1)
                validate, evaluate = min(validate, often), min(evaluate, often)
        return cls(config.logging_steps or 0, validate, evaluate, config.checkpoint_frequency or 0)

    def of_metric(self, metric: str) -> int:
        return self.validate if metric.startswith("val_") else self.evaluate

    def due_at(self, step: int) -> Due:
        return Due(
            *(
                bool(every and step) and step % every == 0
                for every in (self.log, self.validate, self.evaluate, self.save)
            )
        )
