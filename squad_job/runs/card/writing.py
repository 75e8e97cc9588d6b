"""Renders a model's card, and updates its scores."""

import json
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from squad_job.config import Config
from squad_job.config.paths import without_folders
from squad_job.config.private import FOLDER_SETTINGS
from squad_job.data.examples import Example
from squad_job.data.prompts.chat import Chat
from squad_job.model.files.public_record import public_record
from squad_job.model.source import Source
from squad_job.runs.card.head import dumped
from squad_job.runs.card.merging import stamped_card, with_sections
from squad_job.runs.card.metadata import datasets_of, inherited_from, language_of, model_index
from squad_job.runs.card.scored_sets import scored_sets
from squad_job.tasks.base import Task
from squad_job.tasks.generative.windows import NO_ANSWER

_MARKUP = re.compile(r"[\\`*\[\]<>&#|!~$]|(?<![^\W_])_|_(?![^\W_])")


def model_card(record: dict[str, Any], training: dict[str, Any], task: Task, held_out: Sequence[Example]) -> str:
    facts = _facts(record)
    defaults, settings = json.loads(json.dumps(vars(Config()))), facts["settings"].items()
    changed = {name: value for name, value in settings if value != defaults[name] and name not in FOLDER_SETTINGS}
    metadata = inherited_from(task.source) | language_of(held_out, task.settings.language) | datasets_of(record)
    metadata |= {"library_name": "transformers", "pipeline_tag": task.pipeline_tag, "tags": ["squad_job"]}
    facts |= {"training": _rounded(training), "changed_settings": changed, "task": task, "no_answer": NO_ANSWER}
    facts["chat"] = task.source.wrapping if isinstance(task.source.wrapping, Chat) else None
    text = _template("model_card.md").render(facts, licence=metadata.get("license"))
    return stamped_card(metadata | model_index(record, facts["sets"][0]), text)


def onnx_card(source: Source, figures: dict[str, Any]) -> str:
    metadata = inherited_from(source) | {"pipeline_tag": "question-answering", "tags": ["squad_job", "onnx"]}
    text = _template("onnx_card.md").render(
        model=without_folders(source.name), multi_span=source.is_multi_span, figures=_rounded(figures)
    )
    return stamped_card(metadata, text)


def with_new_scores(card: str, record: dict[str, Any], *, for_the_hub: bool) -> str:
    """Replaces the card's data and scores, and keeps the user's edits. The Hub lists only scores `for_the_hub`."""
    template, facts = _template("model_card.md"), _facts(record)
    sections = "".join(template.blocks["scores"](template.new_context(facts)))
    return with_sections(card, sections, "## Training", model_index(record, facts["sets"][0]) if for_the_hub else {})


def _facts(record: dict[str, Any]) -> dict[str, Any]:
    """Returns what the template may show of a record."""
    public = json.loads(json.dumps(public_record(record)))  # YAML would tag a tuple.
    return public | {"sets": scored_sets(record)}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(each) for name, each in value.items()}
    if not isinstance(value, float):
        return value
    return round(value, 2) if abs(value) >= 1 else float(f"{value:.2g}")


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["yaml"] = lambda values: dumped(values).rstrip()
    environment.filters["literal"] = lambda text: repr(str(text))  # on one line, so it cannot end a block of code
    environment.filters["as_text"] = lambda text: _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return environment.get_template(name)
