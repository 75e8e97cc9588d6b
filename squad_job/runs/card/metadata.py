"""The YAML at the head of a card, which the Hub reads."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from squad_job.data.examples import Example
from squad_job.evaluation.languages import sample_of
from squad_job.model.files.record import CARD
from squad_job.model.source import Source

_HEAD = re.compile(r"\A\ufeff?\s*---[ \t]*\r?\n(.*?\n)---[ \t]*\r?\n", re.DOTALL)
_INHERITED = ("language", "license", "license_name", "license_link")
_ON_THE_HUB = {"squadv1": ("rajpurkar/squad", "SQuAD v1.1"), "squadv2": ("rajpurkar/squad_v2", "SQuAD v2.0")}
_METRICS = {"exact": ("exact_match", "Exact match"), "f1": ("f1", "F1")}


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """Its metadata and its text. A head that cannot be read counts as text."""
    head = _HEAD.match(card)
    try:
        metadata = yaml.safe_load(head[1]) if head else None
    except (yaml.YAMLError, ValueError):
        metadata = None
    return (metadata, card[head.end() :]) if head and isinstance(metadata, dict) else ({}, card)


def joined_card(metadata: dict[str, Any], text: str) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True, width=120)}---\n{text}"


def inherited_from(source: Source) -> dict[str, Any]:
    """What a model takes from the one that it was made of."""
    path = source.files.optional_file(CARD) if source.files else None
    theirs, _ = split_card(path.read_text("utf-8", "replace") if path else "")
    # The Hub refuses a base_model that is a local path.
    base = {"base_model": source.name} if source.revision else {}
    return {name: theirs[name] for name in _INHERITED if theirs.get(name)} | base


def language_of(examples: Sequence[Example], scoring_language: str) -> dict[str, Any]:
    """Empty if it cannot be told, and then the base model's stands."""
    found = sample_of(examples).language or (None if scoring_language == "squad" else scoring_language)
    return {"language": [found]} if found else {}


def datasets_of(record: dict[str, Any]) -> dict[str, Any]:
    known = _ON_THE_HUB.get(record["course"]["training data"]["name"].rpartition(", ")[0])
    return {"datasets": [known[0]]} if known else {}


def model_index(record: dict[str, Any]) -> dict[str, Any]:
    """The plain scores are the first set's, so only its files are named."""
    name = record["judging"]["validation data"]["name"].rpartition(", ")[0]
    files = [entry.rpartition("=") for entry in name.split(" ")]
    own = ", ".join(Path(file).name for set_name, _, file in files if set_name == files[0][0])
    (hub_id, title), count = _ON_THE_HUB.get(name) or ("custom", own), f"{record['results']['total']} questions"
    metrics = [
        {"type": kind, "name": label, "value": round(record["results"][key], 2)}
        for key, (kind, label) in _METRICS.items()
    ]
    result = {
        "task": {"type": "question-answering", "name": "Question Answering"},
        "dataset": {"type": hub_id, "name": f"{title} ({count})", "split": "validation"},
        "metrics": metrics,
    }
    return {"model-index": [{"name": record["run_name"], "results": [result]}]}
