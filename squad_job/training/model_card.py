"""The README.md of an exported model."""

import json
import textwrap
from typing import Any

import yaml

from squad_job.config import Config
from squad_job.training.task import Task

_NOT_ABOUT_THE_MODEL = ("fsx_prefix", "output_dir", "checkpoint_dir", "logging_dir", "cache_dir")


def model_card(record: dict[str, Any], training: dict[str, Any], scores: dict[str, float], task: Task) -> str:
    base = record["base_model"]
    header = {"library_name": "transformers", "pipeline_tag": task.pipeline_tag, "tags": ["squad_job"]}
    if base["revision"]:  # The Hub refuses a base_model that is a local path.
        header["base_model"] = base["name"]
    defaults = json.loads(json.dumps(vars(Config())))
    changed = {k: v for k, v in record["settings"].items() if v != defaults[k] and k not in _NOT_ABOUT_THE_MODEL}
    data = {
        "training": record["course"]["training data"]["name"],
        "validation": record["judging"]["validation data"]["name"],
    }
    rows = "\n".join(f"| `{name}` | {round(value, 2)} |" for name, value in scores.items())
    return f"""\
---
{yaml.safe_dump(header)}---

# {task.name.capitalize()} question-answering model

Fine-tuned with squad_job from:

{_block(base)}

## Data

{_block(data)}

## Scores

On the validation data, in percent.

| Metric | Value |
|---|---|
{rows}

## Training

{_block(training)}

Settings other than the defaults (`run_config.json` has them all):

{_block(changed)}

## Use

```python
from transformers import {task.auto_class}, AutoTokenizer

model = {task.auto_class}.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
```
"""


def _block(values: dict[str, Any]) -> str:
    """An indented block, in which no name or path can become markup."""
    return textwrap.indent(yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120).rstrip(), "    ")
