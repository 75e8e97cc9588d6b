"""The README.md of an exported model."""

import json
import re
from typing import Any

import jinja2
import yaml

from squad_job.config import Config
from squad_job.tasks.base import Task

CARD = "README.md"
_NOT_ABOUT_THE_MODEL = ("fsx_prefix", "output_dir", "checkpoint_dir", "logging_dir", "cache_dir")
_MARKUP = re.compile(r"[\\`*\[\]<>&#|!~$]|(?<![^\W_])_|_(?![^\W_])")


def model_card(record: dict[str, Any], training: dict[str, Any], task: Task) -> str:
    defaults, settings = vars(Config()), record["settings"].items()
    changed = {name: value for name, value in settings if value != defaults[name] and name not in _NOT_ABOUT_THE_MODEL}
    plain = json.loads(json.dumps(changed))  # YAML would tag a tuple.
    return _template().render(record, training=training, changed_settings=plain, task=task)


def with_new_scores(card: str, record: dict[str, Any]) -> str:
    """Leaves the rest as it is, since people add to a card."""
    template = _template()
    for title in ("Data", "Scores"):
        section = "".join(template.blocks[title](template.new_context(record)))
        if old := re.search(rf"^## {title}\s*$.*?(?=^#|\Z)", card, re.MULTILINE | re.DOTALL):
            card = card[: old.start()] + section + card[old.end() :]
        else:
            card += f"\n{section}"
    return card


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["yaml"] = lambda values: yaml.safe_dump(
        values, sort_keys=False, allow_unicode=True, width=120
    ).rstrip()
    environment.filters["as_text"] = lambda text: _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return environment.get_template("model_card.md")
