"""What makes a run the run that it is, as its checkpoints and its output folder record it."""

import json
from dataclasses import dataclass
from typing import Any

from squad_job.config import Config, saved_settings, settings_with_role
from squad_job.places import Places, default_run_name
from squad_job.training.parts import Parts
from squad_job.training.question_sets import RunData

_DATA_RULES = 2  # by which files are read and windows labelled. Release 1.0.0 recorded none.


@dataclass(frozen=True)
class ResumeRules:
    """How strictly an earlier run of the same name must match."""

    exact_match_only: bool = False  # Any other batch size or scoring setting makes it another run.
    may_change: frozenset[str] = frozenset()  # as population-based training does in mid-run
    is_trial: bool = False  # whose search has checked the trackers, and must not lose trials to their outage
    ends_the_process: bool = False  # so that a signal after the export has nothing left to stop


def describe_run(
    config: Config,
    parts: Parts,
    places: Places,
    data: RunData,
    *,
    revision: str | None,
    weights_digest: str,
    tokenizer_digest: str,
    architecture: dict[str, Any],
    method_contents: dict[str, Any],
) -> dict[str, Any]:
    """Files count by their content, so they may move. `name` is only there for messages."""
    assert data.train
    train_flag = "train_file" if config.train_file else "dataset"
    train_name = " ".join(config.train_file) or config.dataset
    train_name = train_name if parts.train_examples is None else "train_examples"
    contents = {
        "model": content("model_name_or_path", config.model_name_or_path, weights_digest),
        "tokenizer": content("tokenizer_name", config.tokenizer_name or config.model_name_or_path, tokenizer_digest),
        "training data": content(train_flag, f"{train_name}, {data.train.questions} questions", data.train.digest),
    }
    held_out_name = " ".join(config.validation_file) or train_name
    held_out = held_out_content(held_out_name if parts.eval_examples is None else "eval_examples", data)
    record = {
        "run_name": places.run_name,
        "default_name": default_run_name(config),
        "output_dir": str(places.output_dir.absolute()),
        "base_model": {"name": config.model_name_or_path, "revision": revision},
        "course": settings_with_role(config, "course") | contents | method_contents | parts.course,
        "judging": settings_with_role(config, "judging") | {"validation data": held_out} | parts.judging,
        "settings": saved_settings(config),
        "asked_batch_size": config.per_gpu_batch_size,  # `settings` will say what ran.
        "architecture": architecture,
        "data_rules": _DATA_RULES,
    }
    return json.loads(json.dumps(record))  # As it will be read back.


def held_out_content(name: str, data: RunData) -> dict[str, str]:
    questions = sum(each.questions for each in data.held_out)
    return content("validation_file", f"{name}, {questions} questions", data.held_out_digest)


def content(flag: str, name: str, digest: str) -> dict[str, str]:
    return {"flag": flag, "name": name, "sha256": digest}


def differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Compares one part of two records. A setting that an older release did not have had its default."""
    defaults = json.loads(json.dumps(vars(Config())))
    dropped = {name: None for name, value in saved.items() if isinstance(value, dict) and name not in current}
    lines = []
    for name, now in (current | dropped).items():
        before: Any = saved.get(name, defaults.get(name))
        if contents := [each for each in (now, before) if isinstance(each, dict)]:
            if len(contents) == 1 or contents[0]["sha256"] != contents[1]["sha256"]:
                lines.append(f"the {name} (--{contents[0]['flag']}) was {_shown(before)}, and is now {_shown(now)}")
        elif before != now:
            lines.append(f"{'--' * (name in defaults)}{name} was {_shown(before)}, and is now {_shown(now)}")
    return lines


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['name']} (sha256 {value['sha256'][:8]})"
    return "not set" if value is None else str(value)
