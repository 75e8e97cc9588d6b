"""Writes a card, and keeps its scores true."""

import json
import re
from collections.abc import Sequence
from typing import Any

import jinja2
import yaml

from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.data.prompts.chat import Chat
from squad_job.data.prompts.windows import NO_ANSWER
from squad_job.model.source import Source
from squad_job.runs.card.metadata import datasets_of, inherited_from, joined_card, language_of, model_index, split_card
from squad_job.runs.scores.origins import PLACES
from squad_job.tasks.base import Task

_MARKUP = re.compile(r"[\\`*\[\]<>&#|!~$]|(?<![^\W_])_|_(?![^\W_])")


def model_card(record: dict[str, Any], training: dict[str, Any], task: Task, held_out: Sequence[Example]) -> str:
    defaults, settings = vars(Config()), record["settings"].items()
    changed = {name: value for name, value in settings if value != defaults[name] and name not in PLACES}
    plain = json.loads(json.dumps(changed))  # YAML would tag a tuple.
    metadata = inherited_from(task.source) | language_of(held_out, task.settings.language) | datasets_of(record)
    metadata |= {"library_name": "transformers", "pipeline_tag": task.pipeline_tag, "tags": ["squad_job"]}
    facts = {"training": _rounded(training), "changed_settings": plain, "task": task, "no_answer": NO_ANSWER}
    facts["chat"] = task.source.wrapping if isinstance(task.source.wrapping, Chat) else None
    text = _template("model_card.md").render(record, licence=metadata.get("license"), **facts)
    return joined_card(metadata | model_index(record), text)


def onnx_card(source: Source, figures: dict[str, Any]) -> str:
    metadata = inherited_from(source) | {"pipeline_tag": "question-answering", "tags": ["squad_job", "onnx"]}
    text = _template("onnx_card.md").render(
        model=source.name, multi_span=source.is_multi_span, figures=_rounded(figures)
    )
    return joined_card(metadata, text)


def with_new_scores(card: str, record: dict[str, Any], *, for_the_hub: bool) -> str:
    """Leaves the rest as it is, since people add to a card. The Hub lists only scores that are `for_the_hub`."""
    metadata, card = split_card(card)
    metadata.pop("model-index", None)
    template = _template("model_card.md")
    for title in ("Data", "Scores"):
        section = "".join(template.blocks[title](template.new_context(record)))
        if old := re.search(rf"^## {title}\s*$.*?(?=^#|\Z)", card, re.MULTILINE | re.DOTALL):
            card = card[: old.start()] + section + card[old.end() :]
        else:
            card += f"\n{section}"
    return joined_card(metadata | (model_index(record) if for_the_hub else {}), card) if metadata else card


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
    environment.filters["yaml"] = lambda values: yaml.safe_dump(
        values, sort_keys=False, allow_unicode=True, width=120
    ).rstrip()
    environment.filters["literal"] = lambda text: repr(str(text))  # on one line, so it cannot end a block of code
    environment.filters["as_text"] = lambda text: _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return environment.get_template(name)
