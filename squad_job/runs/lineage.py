"""Tracks what a model carries over from its training, beside its weights and its settings."""

from collections.abc import Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from squad_job.config import Config
from squad_job.config.declaration import as_default, is_default
from squad_job.data.overlap import packed, trained_contexts
from squad_job.model.files.record import RECORD, RunRecord, read_record
from squad_job.model.source import Source

LIMITS = ("max_answer_length", "max_new_tokens", "n_best_size")  # on answers
_TRAINED_ON: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()  # by a model that a Python caller holds


@dataclass(frozen=True)
class Lineage:
    trained_on: frozenset[str]  # the hashes of the contexts
    open_limits: list[str]  # the names in LIMITS that no user has set, so that the job may fit them to the data

    @classmethod
    def of(cls, asked: Config, source: Source, also_trained_on: Set[str] = frozenset()) -> "Lineage":
        """Reads what a model was trained on, and which answer limits no user has set, either now or in its training."""
        at_default = [name for name in LIMITS if source.trained_with.get(name) in (None, getattr(Config, name))]
        open_limits = [
            name for name in source.record.get("open_limits", at_default) if is_default(getattr(asked, name))
        ]
        return cls(frozenset(trained_contexts(source.record) | also_trained_on), open_limits)

    def to_record(self) -> RunRecord:
        return {"trained_contexts": packed(self.trained_on), "open_limits": self.open_limits}

    def attach_to(self, model: Any) -> None:
        """Remembers a caller's model's training contexts, for the next Trainer that is given it."""
        _TRAINED_ON[model] = self.trained_on


def contexts_of_given_model(model: Any) -> frozenset[str]:
    """Returns the hashes of the contexts that a caller's model was trained on, in this process or in its saved run."""
    in_this_process = _TRAINED_ON.get(model) if hasattr(model, "config") else None
    return in_this_process or frozenset(trained_contexts(_record_of(model)))


def with_limits_of_given_model(asked: Config, model: Any) -> Config:
    """Fills in the answer limits (such as max_answer_length) that the user left unset, from the model's saved run.

    A limit that the user of that run set stays fixed. One that the job chose (an "open" limit) is marked by
    `as_default` as still unset, so that this job may raise it to fit its own data.
    """
    record = _record_of(model)
    saved, chosen_by_job = record.get("settings", {}), record.get("open_limits", ())
    limits: dict[str, Any] = {
        name: as_default(saved[name]) if name in chosen_by_job else saved[name]
        for name in LIMITS
        if is_default(getattr(asked, name)) and saved.get(name) not in (None, getattr(asked, name))
    }
    return replace(asked, **limits)


def _record_of(model: Any) -> RunRecord:
    folder = getattr(model, "name_or_path", "")
    return read_record(Path(folder, RECORD) if folder else None)
