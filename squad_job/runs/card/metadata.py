"""Builds a card's metadata, which the Hub reads."""

from collections.abc import Sequence
from typing import Any

from squad_job.config.paths import without_hashes
from squad_job.data.examples import Example
from squad_job.evaluation.languages import sample_of
from squad_job.model.files.record import CARD
from squad_job.model.source import Source
from squad_job.runs.card.head import split_card
from squad_job.runs.card.scored_sets import ScoredSet

_INHERITED = ("language", "license", "license_name", "license_link")
_ON_THE_HUB = {"squadv1": ("rajpurkar/squad", "SQuAD v1.1"), "squadv2": ("rajpurkar/squad_v2", "SQuAD v2.0")}
_METRICS = {"exact": ("exact_match", "Exact match"), "f1": ("f1", "F1")}


def inherited_from(source: Source) -> dict[str, Any]:
    """Returns the metadata that a model inherits from its base model."""
    path = source.files.optional_file(CARD) if source.files else None
    theirs, _ = split_card(path.read_text("utf-8", "replace") if path else "")
    # The Hub refuses a base_model that is a local path.
    base = {"base_model": source.name} if source.revision else {}
    return {name: theirs[name] for name in _INHERITED if theirs.get(name)} | base


def language_of(examples: Sequence[Example], scoring_language: str) -> dict[str, Any]:
    """Returns the `language` key, or nothing if it is unknown, so that the base model's stands."""
    found = sample_of(examples).language or (None if scoring_language == "squad" else scoring_language)
    return {"language": [found]} if found else {}


def datasets_of(record: dict[str, Any]) -> dict[str, Any]:
    known = _ON_THE_HUB.get(record["course"]["training data"]["name"].rpartition(", ")[0])
    return {"datasets": [known[0]]} if known else {}


def model_index(record: dict[str, Any], first: ScoredSet) -> dict[str, Any]:
    """Lists the first set's scores. If only some of its questions were trained on, they are the scores on the rest."""
    results, prefix = record["results"], "unseen_" if first.is_partly_seen else ""
    if f"{prefix}total" not in results:
        return {}
    hub_id, title = _ON_THE_HUB.get(first.files) or ("custom", first.files)
    count = f"{results['total']} questions"
    if first.is_partly_seen:
        count = f"the {results['unseen_total']} of its {count} that were not trained on"
    elif first.is_split_off and not first.is_all_seen:
        count += ", held out of it"
    split = {} if first.seen is None else {"split": "train" if first.is_all_seen else "validation"}
    result = {
        "task": {"type": "question-answering", "name": "Question Answering"},
        "dataset": {"type": hub_id, "name": f"{title} ({count})"} | split,
        "metrics": [
            {"type": kind, "name": label, "value": round(results[prefix + key], 2)}
            for key, (kind, label) in _METRICS.items()
        ],
    }
    return {"model-index": [{"name": without_hashes(record["run_name"]), "results": [result]}]}
