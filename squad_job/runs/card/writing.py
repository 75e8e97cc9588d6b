"""Renders a model's card with the metadata that the Hub reads, and updates its scores."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2

from squad_job.config import Config
from squad_job.config.paths import FOLDER_SETTINGS, NAMED_SET, without_folders, without_hashes
from squad_job.data.chat import Chat
from squad_job.data.examples import Example
from squad_job.evaluation.languages import sample_of
from squad_job.evaluation.results import combined
from squad_job.model.files.record import CARD, RunRecord, data_names, public_record
from squad_job.model.source import Source
from squad_job.runs.card.head import dumped, split_card
from squad_job.runs.card.merging import stamped_card, with_score_sections
from squad_job.tasks.base import Task
from squad_job.tasks.generative.windows import NO_ANSWER

_MARKUP = re.compile(r"[\\`*\[\]<>&#|!~$]|(?<![^\W_])_|_(?![^\W_])")
_INHERITED = ("language", "license", "license_name", "license_link")
_ON_THE_HUB = {"squadv1": ("rajpurkar/squad", "SQuAD v1.1"), "squadv2": ("rajpurkar/squad_v2", "SQuAD v2.0")}
_METRICS = {"exact": ("exact_match", "Exact match"), "f1": ("f1", "F1")}


@dataclass(frozen=True)
class _ScoredSet:
    """Describes a scored set, and how many of its questions the model was trained on."""

    name: str
    files: str
    total: int | None
    seen: int | None  # the questions that the model was trained on, or None if that is unknown
    is_split_off: bool  # from the training files
    is_cross_validated: bool

    @property
    def is_all_seen(self) -> bool:
        return bool(self.seen) and self.seen == self.total

    @property
    def is_partly_seen(self) -> bool:
        return bool(self.seen) and not self.is_all_seen


def model_card(record: RunRecord, training: dict[str, Any], task: Task, held_out: Sequence[Example]) -> str:
    facts = _facts(record)
    defaults, settings = json.loads(json.dumps(vars(Config()))), facts["settings"].items()
    changed = {name: value for name, value in settings if value != defaults[name] and name not in FOLDER_SETTINGS}
    metadata = _inherited_from(task.source)
    scoring_language = None if task.settings.language == "squad" else task.settings.language
    if language := sample_of(held_out).language or scoring_language:
        metadata["language"] = [language]
    if dataset := _ON_THE_HUB.get(record["course"]["training data"]["name"].rpartition(", ")[0]):
        metadata["datasets"] = [dataset[0]]
    metadata |= {"library_name": "transformers", "pipeline_tag": task.pipeline_tag, "tags": ["squad_job"]}
    facts |= {"training": _rounded(training), "changed_settings": changed, "task": task, "no_answer": NO_ANSWER}
    facts["chat"] = task.source.wrapping if isinstance(task.source.wrapping, Chat) else None
    text = _template("model_card.md").render(facts, licence=metadata.get("license"))
    return stamped_card(metadata | _model_index(record, facts["sets"][0]), text)


def onnx_card(source: Source, figures: dict[str, Any]) -> str:
    metadata = _inherited_from(source) | {"pipeline_tag": "question-answering", "tags": ["squad_job", "onnx"]}
    text = _template("onnx_card.md").render(
        model=without_folders(source.name), multi_span=source.is_multi_span, figures=_rounded(figures)
    )
    return stamped_card(metadata, text)


def with_new_scores(card: str, record: RunRecord, *, for_the_hub: bool) -> str:
    """Replaces the card's data and scores, and keeps the user's edits. The Hub lists only scores `for_the_hub`."""
    template, facts = _template("model_card.md"), _facts(record)
    sections = "".join(template.blocks["scores"](template.new_context(facts)))
    return with_score_sections(card, sections, _model_index(record, facts["sets"][0]) if for_the_hub else {})


def _facts(record: RunRecord) -> dict[str, Any]:
    """Returns what the template may show of a record."""
    public = json.loads(json.dumps(public_record(record)))  # YAML would tag a tuple.
    intervals = combined(public.get("intervals") or {"": {}})
    return public | {"sets": _scored_sets(record), "intervals": intervals, "verdicts": public.get("verdicts", {})}


def _scored_sets(record: RunRecord) -> list[_ScoredSet]:
    """Returns the sets in the order in which they were last given, and then any that were scored earlier."""
    settings, results = record.get("settings", {}), record["results"]
    scored = data_names(record["judging"]["validation data"]["name"], settings)
    is_split_off = scored == data_names(record["course"]["training data"]["name"], settings)
    is_split_off &= bool(settings.get("train_file")) and not settings.get("validation_file")
    counts, cross_validated = record.get("seen_questions", {}), record.get("cross_validated", ())
    files: dict[str, list[str]] = {}
    for entry in scored:
        named = NAMED_SET.fullmatch(entry)
        files.setdefault(named[1] if named else "", []).append(named[2] if named else entry)
    # A Python caller's sets have no files, and a file's name may have =.
    if counts and counts.keys().isdisjoint(files):
        files = {next(iter(counts)): scored}

    def described(name: str) -> _ScoredSet:
        is_first = name == next(iter(files))
        total = results.get(f"{name}_total" if name else "total", results.get("total") if is_first else None)
        seen = counts.get(name)
        if seen is None and is_split_off and not settings.get("validation_split"):
            seen = total
        if not seen and "trained_contexts" not in record:  # as in a download, where no overlap can be found
            seen = None
        return _ScoredSet(name, ", ".join(files.get(name, ())), total, seen, is_split_off, name in cross_validated)

    return [described(name) for name in files | counts]


def _model_index(record: RunRecord, first: _ScoredSet) -> dict[str, Any]:
    """Lists the first set's scores. If only some of its questions were trained on, they are the scores on the rest."""
    results, prefix = record["results"], "unseen_" if first.is_partly_seen else ""
    if f"{prefix}total" not in results:
        return {}
    hub_id, title = _ON_THE_HUB.get(first.files) or ("custom", first.files)
    count = f"{results['total']} questions"
    if first.is_partly_seen:
        count = f"the {results['unseen_total']} of its {count} that were not trained on"
    elif first.is_cross_validated:
        count += ", cross-validated"
    elif first.is_split_off and not first.is_all_seen:
        count += ", held out of it"
    count += f", {results['model_labelled']} model-labelled" if "model_labelled" in results else ""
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


def _inherited_from(source: Source) -> dict[str, Any]:
    """Returns the metadata that a model inherits from its base model."""
    path = source.files.optional_file(CARD) if source.files else None
    theirs, _ = split_card(path.read_text("utf-8", "replace") if path else "")
    # The Hub refuses a base_model that is a local path.
    base = {"base_model": source.name} if source.revision else {}
    return {name: theirs[name] for name in _INHERITED if theirs.get(name)} | base


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(each) for name, each in value.items()}
    if not isinstance(value, float):
        return value
    return round(value, 2) if abs(value) >= 1 else float(f"{value:.2g}")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["yaml"] = lambda values: dumped(values).rstrip()
    environment.filters["literal"] = lambda text: repr(str(text))  # on one line, so it cannot end a block of code
    environment.filters["as_text"] = lambda text: _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return environment.get_template(name)
