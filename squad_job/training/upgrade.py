"""Lets a run that release 1.0.0 began go on, although its files now read, or its windows are labelled, otherwise."""

import logging
from dataclasses import dataclass
from typing import Any

from squad_job.config import Config
from squad_job.setting import Inherited
from squad_job.training.identity import differences
from squad_job.training.question_sets import RunData

log = logging.getLogger(__name__)

_PARTS = ("course", "judging")


def is_from_1_0(record: dict[str, Any]) -> bool:
    return "data_rules" not in record


@dataclass(frozen=True)
class Upgrade:
    reasons: dict[str, list[str]]  # by the entry of the record that they may have changed

    @classmethod
    def of(cls, asked: Config, trained_with: dict[str, Any], data: RunData) -> "Upgrade":
        """`trained_with` has the settings of the run that made the starting model."""
        reasons = {"training data": data.train_changes, "validation data": data.held_out_changes}
        inherited = ["the starting model's answer settings now hold"]
        if asked.version_2_with_negative is None:
            allowed = bool(trained_with.get("version_2_with_negative"))
            reasons["version_2_with_negative"] = data.train_changes + data.held_out_changes + inherited * allowed
        if isinstance(asked.language, Inherited) and "language" in trained_with:
            reasons["language"] = inherited
        return cls(reasons)

    def reconciled(self, earlier: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
        """The earlier record, as this release would have written it."""
        return earlier | {part: earlier[part] | self._explained(part, earlier, record) for part in _PARTS}

    def changes_the_scoring(self, earlier: dict[str, Any], record: dict[str, Any]) -> bool:
        return bool(self._explained("judging", earlier, record))

    def warn(self, earlier: dict[str, Any], record: dict[str, Any], consequence: str) -> None:
        if names := [name for part in _PARTS for name in self._explained(part, earlier, record)]:
            reasons = dict.fromkeys(reason for name in names for reason in self.reasons[name])
            log.warning(
                "Release 1.0.0 began this run, and read its input otherwise. %s What has changed:%s",
                *(consequence, "".join(f"\n  {reason}" for reason in reasons)),
            )

    def _explained(self, part: str, earlier: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
        return {
            name: now
            for name, now in record[part].items()
            if is_from_1_0(earlier) and self.reasons.get(name)
            if differences(earlier[part], earlier[part] | {name: now})
        }
