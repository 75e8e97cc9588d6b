"""Identifies a caller's optimizer and functions, so that a run can tell whether they have changed."""

import base64
import itertools
import math
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from squad_job.config import Config
from squad_job.runs import migrate
from squad_job.runs.overrides import SPARED_FROM_DECAY, UserOverrides, optimizer_config
from squad_job.runs.source_identity import by_config, by_source, by_source_and_values, name_of
from squad_job.runtime.files import fingerprint

# Stored runs hold the results for these inputs, so none of them can change.
_EVERY_UPDATE_UP_TO, _SPACING, _LONGEST_RUN = 1000, 1.02, 10_000_000
_WINDOWS, _DIRECTIONS = 48, 4
# Another processor or TensorFlow rounds otherwise, and a run must resume there.
_RELATIVE_TOLERANCE, _TOLERANCE_NEAR_ZERO = 2e-5, 1e-6


@dataclass(frozen=True)
class CodeIdentity:
    """Identifies each piece of code by a label, for the run's name, and by evidence that tells whether it changed."""

    overrides: UserOverrides
    labels: Mapping[str, str | None]
    evidence: Mapping[str, str | np.ndarray]  # a probe's results, or else a description

    @classmethod
    def of(cls, overrides: UserOverrides, settings: Config) -> "CodeIdentity":
        """Fingerprints a caller's code: the schedule and loss by their outputs on fixed inputs, or else by source."""
        evidence_for: dict[str, Callable[[Any], str | np.ndarray]] = {
            "optimizer": _describe_optimizer,
            "schedule": partial(_results_or_source, partial(_rates_of, total_steps=settings.total_steps)),
            "compute_loss": partial(_results_or_source, partial(_losses_of, length=settings.max_seq_length)),
            "compute_metrics": by_source,
        }
        given = {name: code for name in evidence_for if (code := getattr(overrides, name)) is not None}
        evidence = {name: evidence_for[name](code) for name, code in given.items()}
        labels = {
            name: found if isinstance(found, str) else f"{name_of(given[name])} ({fingerprint(found.tolist())[:8]})"
            for name, found in evidence.items()
        }
        return cls(overrides, dict.fromkeys(evidence_for) | labels, evidence)

    @property
    def course(self) -> dict[str, str | None]:  # the labels of the code that affects training
        return {name: self.labels[name] for name in ("optimizer", "schedule", "compute_loss")}

    @property
    def judging(self) -> dict[str, str | None]:  # the labels of the code that affects only evaluation
        return {"compute_metrics": self.labels["compute_metrics"]}

    def to_json(self) -> dict[str, Any]:
        """Returns the evidence, for a record's `code`."""
        return {name: found if isinstance(found, str) else _packed(found) for name, found in self.evidence.items()}

    def as_recorded(self, record: Mapping[str, Any]) -> "CodeIdentity":
        """Reuses a saved run's label for each piece of code that is unchanged, so that rounding does not rename it."""
        labels = {**record, **record.get("course", {}), **record.get("judging", {})}

        def is_same(name: str) -> bool:
            ours, theirs = self.evidence[name], record.get("code", {}).get(name)
            if theirs is None:
                return labels.get(name) in migrate.labels_before_probes(record, getattr(self.overrides, name))
            if isinstance(ours, str) or isinstance(theirs, str):
                return isinstance(ours, str) and ours == theirs
            return _agree(ours, np.frombuffer(zlib.decompress(base64.b64decode(theirs["float32"])), np.float32))

        return replace(self, labels={**self.labels, **{name: labels[name] for name in filter(is_same, self.evidence)}})


def _packed(results: np.ndarray) -> dict[str, str]:
    return {"float32": base64.b64encode(zlib.compress(results.tobytes())).decode()}


def _describe_optimizer(optimizer: Any) -> str:
    """Lists an optimizer's settings. A schedule that it has as its rate is identified separately."""
    config = {name: np.asarray(value).tolist() for name, value in optimizer_config(optimizer).items()}
    names, variables = (getattr(optimizer, attribute, None) or () for attribute in SPARED_FROM_DECAY)
    spared = {"spared_from_decay": [*names, f"{len(variables)} variables"]} if names or variables else {}
    return by_config(optimizer, config | spared)


def _results_or_source(probe: Callable[[Any], np.ndarray], code: Any) -> str | np.ndarray:
    """Identifies `code` by what `probe` gets from it, or by its source if that fails or differs between two calls."""
    with suppress(Exception):  # The run reports the error, if it meets it too.
        if _agree(found := probe(code), probe(code)):
            return found
    return by_source_and_values(code)


def _rates_of(schedule: Callable[[int], Any], total_steps: int | None) -> np.ndarray:
    """Returns two rows: the schedule's rates, and the updates at which it jumps between those that were sampled."""
    import tensorflow as tf

    def rate(update: int) -> float:
        try:
            with tf.device("/CPU:0"):
                return float(schedule(update))
        except Exception:  # It need not be defined beyond the run's end. Before that, the run reports the error.
            return math.nan

    last = (total_steps or _LONGEST_RUN) - 1
    updates = list(range(min(last, _EVERY_UPDATE_UP_TO) + 1))
    while updates[-1] < last:
        updates.append(min(int(updates[-1] * _SPACING), last))
    points = [(update, rate(update)) for update in updates]
    if not any(abs(value) > 0 for _, value in points):
        raise ValueError("The schedule gives no rate yet. It may wait for a value from a callback.")
    jumps = [_jump_between(rate, *pair) for pair in itertools.pairwise(points)]
    with np.errstate(over="ignore"):
        return np.array([[value for _, value in points], [0, *jumps]]).astype(np.float32)


def _jump_between(rate: Callable[[int], float], low: tuple[int, float], high: tuple[int, float]) -> int:
    """Finds by bisection the one update that makes most of the change between two points, or returns 0."""
    change = abs(high[1] - low[1])
    if high[0] - low[0] == 1 or not change > 1e-3 * abs(low[1]):
        return 0
    while high[0] - low[0] > 1:
        middle = (update := (low[0] + high[0]) // 2), rate(update)
        low, high = max((low, middle), (middle, high), key=lambda half: abs(half[1][1] - half[0][1]))
        if not abs(high[1] - low[1]) > 0.7 * change:
            return 0
    return high[0]


def _losses_of(compute_loss: Callable[..., Any], length: int) -> np.ndarray:
    """Returns a row of the losses of some made-up windows, then rows of their gradients along fixed directions."""
    import tensorflow as tf

    from squad_job.model.kernels.positions import MASKED

    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every NumPy.
    lengths = np.linspace(min(4, length), length, _WINDOWS).astype(np.int32)
    starts = random.randint(0, lengths)
    ends = np.minimum(starts + random.choice([0, 1, 4, 20, 100], _WINDOWS), lengths - 1)
    positions = np.stack([starts, ends]).astype(np.int32)
    positions[:, ::5] = 0  # "no answer"
    logits = random.randn(2, _WINDOWS, length) * random.choice([0.1, 1, 3, 10], (_WINDOWS, 1))
    logits += 12 * (np.arange(length) == positions[..., None]) * random.randint(0, 2, (_WINDOWS, 1))
    logits = np.where(np.arange(length) < lengths[:, None], logits, MASKED).astype(np.float32)

    def measure(both: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not tf.executing_eagerly():  # Seeding this function's own graph makes a random loss repeat.
            tf.compat.v1.get_default_graph().seed = 0
        with tf.GradientTape() as tape:
            tape.watch(both)
            losses = tf.cast(compute_loss(both[0], both[1], *tf.unstack(positions)), tf.float32)
        return losses, tape.gradient(losses, both, unconnected_gradients=tf.UnconnectedGradients.ZERO)

    directions = random.randn(_DIRECTIONS, *logits.shape)

    def rows(function: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]) -> np.ndarray:
        losses, gradients = function(tf.constant(logits))
        return np.vstack([losses.numpy(), np.einsum("swt,dswt->dw", gradients.numpy(), directions)]).astype(np.float32)

    with tf.device("/CPU:0"):
        try:
            traced = tf.function(measure).get_concrete_function(tf.constant(logits))
        except Exception:  # It may work only eagerly, as under --eager.
            return rows(measure)
        # A scalar that a callback raises from 0 would hide the term that it scales, so each is also tried one higher.
        scalars = [(each, each.numpy()) for each in traced.variables if each.shape.rank == 0 and each.dtype.is_numeric]
        try:
            found = [rows(traced)]
            for variable, value in scalars:
                variable.assign(value + 1)
            return np.vstack([*found, rows(traced)] if scalars else found)
        finally:
            for variable, value in scalars:
                variable.assign(value)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Tells whether two probes' results are the same up to rounding."""
    if ours.size != theirs.size:
        return False
    early = np.abs(ours[:, :_EVERY_UPDATE_UP_TO])  # Far beyond a run's end, a schedule may be huge.
    scale = np.max(early, axis=1, where=np.isfinite(early), initial=0, keepdims=True)
    close = np.isclose(ours, theirs.reshape(ours.shape), _RELATIVE_TOLERANCE, _TOLERANCE_NEAR_ZERO * scale, True)
    return bool(close.all())
