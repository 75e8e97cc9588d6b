"""Collects the settings that a user gave, from parsed flags and from a config file."""

import difflib
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from squad_job.config import Config
from squad_job.config.declaration import BOOLEAN_WORDS
from squad_job.config.groups import RIVALS
from squad_job.config.paths import with_full_paths
from squad_job.errors import InputError
from squad_job.runtime.text import decoded

PRECISION_SWITCHES = {"fp16": "fp16", "bf16": "bf16", "skip_amp": "fp32"}
# Flags of transformers' QA scripts that ask for what we do anyway.
ALWAYS_ON = ("do_train", "do_eval")
_ADVICE_ON_FOREIGN_FLAGS = {
    "data_dir": "Use --train_file and --validation_file, or put SQuAD's files in PREFIX/squad_data (--fsx_prefix).",
    "predict_file": "Use --validation_file to score a file, or the predict command with --input.",
    "test_file": "Use the predict command with --input, or --validation_file NAME=FILE to score it.",
    "do_predict": "Use the predict command.",
    "config_name": "The config.json beside the weights is used: edit it there, or use --dropout.",
    "dataset_name": "Use --dataset squadv1 or --dataset squadv2.",
    "model_type": "The type is read from the model's config.json; drop the flag.",
    "do_lower_case": "The model's tokenizer decides the case; drop the flag.",
    "pad_to_max_length": "Batches get no more padding than they need; drop the flag.",
    "per_gpu_train_batch_size": "Use --per_gpu_batch_size.",
    "eval_strategy": "Use --evaluate_frequency STEPS.",
    "evaluation_strategy": "Use --evaluate_frequency STEPS.",
    "save_strategy": "Use --checkpoint_frequency STEPS.",
}
_NAMES = {alias: f.name for f in fields(Config) for alias in (f.name, *f.metadata["aliases"])}


def make_config(flags: dict[str, Any]) -> Config:
    """Builds the config from parsed flags. Those that are not settings are left to the caller."""
    return Config(**given_settings(flags))


def config_of_names(settings: dict[str, Any], caller: str) -> Config:
    """Builds the config from keyword arguments, whose names may be aliases."""
    return Config(**{setting_named(name, caller): value for name, value in settings.items()})


def given_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Merges the flags over their --config file. The values are not yet checked."""
    from_file = _settings_in(_read_config_file(Path(flags["config"]))) if flags.get("config") else {}
    return overridden(from_file, _settings_in(flags))


def overridden(settings: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merges `given` over `settings`. A given setting also replaces any other that sets the same thing."""
    for pair in RIVALS:
        if given.keys() & set(pair):
            settings = {name: value for name, value in settings.items() if name not in pair}
    no_files = {"train_file": (), "validation_file": ()} if "dataset" in given else {}
    return settings | no_files | given


def is_on(flags: dict[str, Any], name: str) -> bool:
    word = str(flags.get(name, False)).lower()
    if word not in BOOLEAN_WORDS:
        raise InputError(f"--{name} is {flags[name]!r}, but it must be true or false.")
    return BOOLEAN_WORDS[word]


def _settings_in(values: dict[str, Any]) -> dict[str, Any]:
    settings = {_NAMES[name]: value for name, value in values.items() if name in _NAMES}
    precisions = {precision for name, precision in PRECISION_SWITCHES.items() if is_on(values, name)}
    if precisions:
        precisions |= {str(settings.get("precision", "auto"))} - {"auto"}
        if len(precisions) > 1:
            raise InputError(f"The flags ask for both {' and '.join(sorted(precisions))}. Choose one --precision.")
        settings["precision"] = precisions.pop()
    if "do_train" in values and not is_on(values, "do_train"):
        raise InputError("To score a model without training it, use the evaluate command in place of --do_train False.")
    return settings


def require_training(flags: dict[str, Any]) -> None:
    if is_on(flags, "do_eval") and "do_train" not in flags:
        raise InputError("To score a model without training it, use the evaluate command. Otherwise add --do_train.")


def require_model_to_answer(flags: dict[str, Any]) -> None:
    """Refuses to answer with a base model by accident: the default one, or the one in a run's saved settings."""
    given = given_settings(flags)
    if given.get("ensemble") or "model_name_or_path" in _settings_in(flags):
        return
    if "model_name_or_path" not in given:
        raise InputError("No model is named. Give --model a run's output folder, or a fine-tuned model on the Hub.")
    if given.keys() >= {declared.name for declared in fields(Config) if declared.metadata["role"] == "action"}:
        raise InputError(
            f"{flags['config']} holds a run's settings, so it names the model that the run began from, "
            f"{given['model_name_or_path']}. Give --model the run's output folder too."
        )


def read_settings_file(path: Path, flag: str) -> dict[str, Any]:
    try:
        content = decoded(path.read_bytes(), str(path))
        try:
            values = json.loads(content)
        except ValueError:
            values = yaml.load(content, _TextLoader)
    except OSError as error:
        raise InputError(f"Cannot read {flag} {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is neither YAML nor JSON: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must map settings to values, as in `learning_rate: 3e-5`.")
    return {str(name).replace("-", "_"): value for name, value in values.items()}


def setting_named(name: str, source: str) -> str:
    """Returns the setting that a name or an alias stands for. `source` says where it came from, for the error."""
    if (plain := name.replace("-", "_")) not in _NAMES:
        raise InputError(f"{source} has the unknown setting {name}. {advice_on_unknown(plain, list(_NAMES))}")
    return _NAMES[plain]


def _read_config_file(path: Path) -> dict[str, Any]:
    values = read_settings_file(path, "--config")
    known = [*_NAMES, *PRECISION_SWITCHES, *ALWAYS_ON]
    for name in values:
        if name not in known:
            raise InputError(f"{path} has the unknown setting {name}. {advice_on_unknown(name, known)}")
    return with_full_paths(path, values)


class _TextLoader(yaml.SafeLoader):
    """Loads every YAML value but null as text, so that a run named 007 or no keeps its name."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def advice_on_unknown(name: str, known: list[str]) -> str:
    if name in _ADVICE_ON_FOREIGN_FLAGS:
        return _ADVICE_ON_FOREIGN_FLAGS[name]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
