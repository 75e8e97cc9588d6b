"""The README.md of an exported model."""

import json
import re
import textwrap
from collections.abc import Iterable
from itertools import chain
from typing import Any

import yaml

from squad_job.config import Config
from squad_job.training.task import Task

CARD = "README.md"
_NOT_ABOUT_THE_MODEL = ("fsx_prefix", "output_dir", "checkpoint_dir", "logging_dir", "cache_dir")
_MARKUP = re.compile(r"[\\`*\[\]<>&#|!~$]|(?<![^\W_])_|_(?![^\W_])")


def model_card(record: dict[str, Any], training: dict[str, Any], task: Task) -> str:
    base = record["base_model"]
    header = {"library_name": "transformers", "pipeline_tag": task.pipeline_tag, "tags": ["squad_job"]}
    if base["revision"]:  # The Hub refuses a base_model that is a local path.
        header["base_model"] = base["name"]
    defaults = json.loads(json.dumps(vars(Config())))
    changed = {k: v for k, v in record["settings"].items() if v != defaults[k] and k not in _NOT_ABOUT_THE_MODEL}
    return f"""\
---
{yaml.safe_dump(header)}---

# {task.name.capitalize()} question-answering model

Fine-tuned with squad_job from:

{_block(base)}

{"".join(_scoring_sections(record).values())}## Training

{_warnings(record["training_warnings"])}{_block(training)}

Settings other than the defaults (`run_config.json` has them all):

{_block(changed)}

## Use

```python
from transformers import {task.auto_class}, AutoTokenizer

model = {task.auto_class}.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
```
"""


def with_new_scores(card: str, record: dict[str, Any]) -> str:
    """Leaves the rest as it is, since people add to a card."""
    for title, section in _scoring_sections(record).items():
        if old := re.search(rf"^## {title}\s*$.*?(?=^#|\Z)", card, re.MULTILINE | re.DOTALL):
            card = card[: old.start()] + section + card[old.end() :]
        else:
            card += f"\n{section}"
    return card


def _scoring_sections(record: dict[str, Any]) -> dict[str, str]:
    data = {
        "training": record["course"]["training data"]["name"],
        "validation": record["judging"]["validation data"]["name"],
    }
    rows = "\n".join(f"| `{name}` | {round(value, 2)} |" for name, value in record["results"].items())
    warnings = _warnings(chain(*record["score_warnings"].values()))
    bodies = {
        "Data": _block(data),
        "Scores": f"{warnings}On the validation data, in percent.\n\n| Metric | Value |\n|---|---|\n{rows}",
    }
    return {title: f"## {title}\n\n{body}\n\n" for title, body in bodies.items()}


def _warnings(warnings: Iterable[str]) -> str:
    escaped = (_MARKUP.sub(r"\\\g<0>", " ".join(warning.split())) for warning in dict.fromkeys(warnings))
    return "".join(f"> **Warning.** {warning}\n\n" for warning in escaped)


def _block(values: dict[str, Any]) -> str:
    """An indented block, in which no name or path can become markup."""
    return textwrap.indent(yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120).rstrip(), "    ")
