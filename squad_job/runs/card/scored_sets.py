"""Describes each scored set in a run's record, and how many of its questions the model was trained on."""

from dataclasses import dataclass
from typing import Any

from squad_job.config.paths import NAMED_SET
from squad_job.model.files.public_record import data_names


@dataclass(frozen=True)
class ScoredSet:
    name: str
    files: str
    total: int | None
    seen: int | None  # the questions that the model was trained on, or None if that is unknown
    is_split_off: bool  # from the training files

    @property
    def is_all_seen(self) -> bool:
        return bool(self.seen) and self.seen == self.total

    @property
    def is_partly_seen(self) -> bool:
        return bool(self.seen) and not self.is_all_seen


def scored_sets(record: dict[str, Any]) -> list[ScoredSet]:
    """Returns the sets in the order in which they were last given, and then any that were scored earlier."""
    settings, results = record.get("settings", {}), record["results"]
    scored = data_names(record["judging"]["validation data"]["name"], settings)
    is_split_off = scored == data_names(record["course"]["training data"]["name"], settings)
    is_split_off &= bool(settings.get("train_file")) and not settings.get("validation_file")
    counts = record.get("seen_questions", {})
    files: dict[str, list[str]] = {}
    for entry in scored:
        named = NAMED_SET.fullmatch(entry)
        files.setdefault(named[1] if named else "", []).append(named[2] if named else entry)
    # A Python caller's sets have no files, and a file's name may have =.
    if counts and counts.keys().isdisjoint(files):
        files = {next(iter(counts)): scored}

    def described(name: str) -> ScoredSet:
        is_first = name == next(iter(files))
        total = results.get(f"{name}_total" if name else "total", results.get("total") if is_first else None)
        seen = counts.get(name)
        if seen is None and is_split_off and not settings.get("validation_split"):
            seen = total
        if not seen and "trained_contexts" not in record:  # as in a download, where no overlap can be found
            seen = None
        return ScoredSet(name, ", ".join(files.get(name, ())), total, seen, is_split_off)

    return [described(name) for name in files | counts]
