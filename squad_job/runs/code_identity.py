"""Identifies a caller's optimizer and functions, so that a run can tell whether they have changed."""

import base64
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from squad_job.config import Config
from squad_job.runs import migrate, probes
from squad_job.runs.overrides import SPARED_FROM_DECAY, UserOverrides, optimizer_config
from squad_job.runs.source_identity import by_config, by_source, by_source_and_values, name_of
from squad_job.runtime.files import fingerprint


@dataclass(frozen=True)
class CodeIdentity:
    """Identifies each piece of code by a label, for the run's name, and by evidence that tells whether it changed."""

    overrides: UserOverrides
    labels: Mapping[str, str | None]
    evidence: Mapping[str, str | np.ndarray]  # a probe's results, or else a description

    @classmethod
    def of(cls, overrides: UserOverrides, settings: Config) -> "CodeIdentity":
        """Probes the schedule and the loss. One that fails, or does not repeat, is known by its source."""
        evidence_for: dict[str, Callable[[Any], str | np.ndarray]] = {
            "optimizer": _describe_optimizer,
            "schedule": partial(_results_or_source, partial(probes.rates_of, total_steps=settings.total_steps)),
            "compute_loss": partial(_results_or_source, partial(probes.losses_of, length=settings.max_seq_length)),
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
    def course(self) -> dict[str, str | None]:
        return {name: self.labels[name] for name in ("optimizer", "schedule", "compute_loss")}

    @property
    def judging(self) -> dict[str, str | None]:
        return {"compute_metrics": self.labels["compute_metrics"]}

    def to_json(self) -> dict[str, Any]:
        """Returns the evidence, for a record's `code`."""
        return {
            name: found
            if isinstance(found, str)
            else {"float32": base64.b64encode(zlib.compress(found.tobytes())).decode()}
            for name, found in self.evidence.items()
        }

    def as_recorded(self, record: Mapping[str, Any]) -> "CodeIdentity":
        """Takes the labels that a run's or a search's record has for the parts that are the same as ours."""
        labels = {**record, **record.get("course", {}), **record.get("judging", {})}

        def is_same(name: str) -> bool:
            if "code" not in record:
                return labels.get(name) in migrate.labels_before_probes(getattr(self.overrides, name))
            ours, theirs = self.evidence[name], record["code"].get(name)
            if isinstance(ours, str) or not isinstance(theirs, dict):
                return isinstance(ours, str) and ours == theirs
            return probes.agree(ours, np.frombuffer(zlib.decompress(base64.b64decode(theirs["float32"])), np.float32))

        return replace(self, labels={**self.labels, **{name: labels[name] for name in filter(is_same, self.evidence)}})


def _describe_optimizer(optimizer: Any) -> str:
    """Lists an optimizer's settings. A schedule that it has as its rate is identified separately."""
    config = {name: np.asarray(value).tolist() for name, value in optimizer_config(optimizer).items()}
    names, variables = (getattr(optimizer, attribute, None) or () for attribute in SPARED_FROM_DECAY)
    spared = {"spared_from_decay": [*names, f"{len(variables)} variables"]} if names or variables else {}
    return by_config(optimizer, config | spared)


def _results_or_source(probe: Callable[[Any], np.ndarray], code: Any) -> str | np.ndarray:
    with suppress(Exception):  # The run reports the error, if it meets it too.
        if probes.agree(found := probe(code), probe(code)):
            return found
    return by_source_and_values(code)
