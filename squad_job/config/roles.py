"""Selects the settings that a run saves, compares on a resume, or inherits from its model."""

from dataclasses import fields, replace
from typing import Any

from squad_job.config import Config
from squad_job.config.declaration import is_default
from squad_job.config.groups import DEFAULT_EPOCHS, DEFAULT_WARMUP_RATIO, GROUPS
from squad_job.errors import InputError


def with_length_defaults(config: Config) -> Config:
    """Fills in the default epochs and warmup ratio, unless steps were given in their place."""
    if config.total_steps is None and config.num_train_epochs is None:
        config = replace(config, num_train_epochs=DEFAULT_EPOCHS)
    if config.warmup_steps is None and config.warmup_ratio is None:
        config = replace(config, warmup_ratio=DEFAULT_WARMUP_RATIO)
    return config


def settings_with_role(config: Config, role: str) -> dict[str, Any]:
    config = with_length_defaults(config)
    return {f.name: getattr(config, f.name) for f in fields(config) if f.metadata["role"] == role}


def saved_settings(config: Config) -> dict[str, Any]:
    """Returns what `run_config.json` holds. Actions such as --restart are left off, as `--config` takes that file."""
    declared = (each for group in GROUPS for each in fields(group))
    return {f.name: f.default if f.metadata["role"] == "action" else getattr(config, f.name) for f in declared}


def family_in(saved: dict[str, Any]) -> str:
    """Tells from a run's saved settings whether its task was extractive or generative."""
    return "generative" if saved.get("prompt_template") else "extractive"


def changed_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that the user gave, actions aside. The rest stay open to the job's own choice."""
    return {
        f.name: value
        for f in fields(config)
        if f.metadata["role"] != "action" and not is_default(value := getattr(config, f.name))
        if value != f.default or is_default(f.default)
    }


def require_settings_of(task: str, config: Config) -> None:
    """Refuses a setting that only another task has. A default passes, as `run_config.json` lists every setting."""
    for f in fields(config):
        value = getattr(config, f.name)
        if f.metadata["task"] not in ("", task) and value != f.default and value is not False:
            raise InputError(
                f"--{f.name} is for the {f.metadata['task']} task, but {config.model_name_or_path} is for the {task} "
                "one. Drop the flag, or choose another --model."
            )


def require_one_model(config: Config) -> None:
    if config.ensemble:
        raise InputError("--ensemble is for the evaluate and predict commands. To make one model of it, use --teacher.")


def inherit(config: Config, trained_with: dict[str, Any]) -> Config:
    """Fills the window and answer settings that the user left alone from those of the model's own run."""
    left_alone = [f.name for f in fields(config) if f.metadata["inherited"] and is_default(getattr(config, f.name))]
    return replace(config, **{name: trained_with[name] for name in left_alone if name in trained_with})
