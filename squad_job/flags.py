"""Turns the command line, and a config file, into a `Config`."""

import argparse
import difflib
import json
import re
from collections.abc import Collection
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn

import yaml

from squad_job.config import GROUPS, RIVALS, Config
from squad_job.errors import InputError
from squad_job.setting import BOOLEAN_WORDS, is_list, value_type
from squad_job.text import decoded

_PRECISION_SWITCHES = {"fp16": "fp16", "bf16": "bf16", "skip_amp": "fp32"}
# Flags of transformers' QA scripts that ask for what we do anyway.
_ALWAYS_ON = ("do_train", "do_eval")
_EQUIVALENTS = {
    "data_dir": "Use --train_file and --validation_file, or put SQuAD's files in PREFIX/squad_data (--fsx_prefix).",
    "predict_file": "Use --validation_file to score a file, or the predict command with --input.",
    "test_file": "Use the predict command with --input, or --validation_file NAME=FILE to score it.",
    "do_predict": "Use the predict command.",
    "config_name": "The config.json beside the weights is used: edit it there, or use --dropout.",
    "dataset_name": "Use --dataset squadv1 or --dataset squadv2.",
    "model_type": "The type is read from the model's config.json; drop the flag.",
    "do_lower_case": "The model's tokenizer decides the case; drop the flag.",
    "pad_to_max_length": "Nothing is padded unless you pass --batching padded; drop the flag.",
    "per_gpu_train_batch_size": "Use --per_gpu_batch_size.",
    "eval_strategy": "Use --evaluate_frequency STEPS.",
    "evaluation_strategy": "Use --evaluate_frequency STEPS.",
    "save_strategy": "Use --checkpoint_frequency STEPS.",
}
_NAMES = {alias: f.name for f in fields(Config) for alias in (f.name, *f.metadata["aliases"])}


class Parser(argparse.ArgumentParser):
    """Takes dashes or underscores and booleans with or without a value, and reports errors as `InputError`."""

    def __init__(self, prog: str, usage: str, description: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, formatter_class=formatter, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e-3 for a flag.
        self._switches: set[str] = set()

    def add_switch(self, name: str, description: str, group: Any = None) -> None:
        self._switches.add(f"--{name}")
        (group or self).add_argument(
            f"--{name}", nargs="?", metavar="BOOL", default=argparse.SUPPRESS, help=description
        )

    def add_settings(self, only: tuple[str, ...] | None = None, unlisted: Collection[str] = ()) -> None:
        if only is None:
            self.add_argument("--config", metavar="FILE", help="A YAML or JSON file of settings. Flags override it.")
            for name, precision in _PRECISION_SWITCHES.items():
                self.add_switch(name, f"The same as --precision {precision}.")
            for name in _ALWAYS_ON:
                self.add_switch(name, argparse.SUPPRESS)
        for declaration in GROUPS:
            group = self.add_argument_group(declaration.__doc__)
            for declared in fields(declaration):
                if only is None or declared.name in only:
                    self._add_setting(declared, group, listed=declared.name not in unlisted)

    def _add_setting(self, declared: Field, group: Any, *, listed: bool) -> None:
        default = shown_default(declared)
        description = declared.metadata["help"] + (f" (default: {default})" if default else "")
        description = description if listed else argparse.SUPPRESS
        if value_type(declared) is bool:
            self.add_switch(declared.name, description, group)
            return
        choices = declared.metadata["choices"]
        usual = {int: "N", float: "X"}.get(value_type(declared), declared.name.split("_")[-1].upper())
        group.add_argument(
            *(f"--{name}" for name in (declared.name, *declared.metadata["aliases"])),
            metavar="|".join(choices) if 0 < len(choices) < 6 else declared.metadata["placeholder"] or usual,
            default=argparse.SUPPRESS,
            help=description,
            **({"nargs": "+", "action": "extend"} if is_list(declared) else {}),
        )

    def parse(self, words: list[str]) -> dict[str, Any]:
        normal = []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if re.match(r"--[a-zA-Z][\w-]*(=|$)", word):
                name, equals, value = word[2:].partition("=")
                flag = "--" + name.replace("-", "_")
                if flag not in self._option_string_actions:
                    known = [option[2:] for option in self._option_string_actions]
                    raise InputError(f"Unknown flag --{name}. {_advice(flag[2:], known)}")
                bare_switch = flag in self._switches and not equals and following.lower() not in BOOLEAN_WORDS
                word = f"{flag}=true" if bare_switch else flag + equals + value
            normal.append(word)
        return vars(self.parse_args(normal))

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See: {self.prog} --help")


def shown_default(declared: Field) -> str:
    default = declared.default
    if declared.metadata["shown"] or default is None:
        return declared.metadata["shown"]
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return " ".join(default)
    return f"{default:g}" if isinstance(default, float) else str(default)


def make_config(flags: dict[str, Any]) -> Config:
    """Builds the config from parsed flags. Those that are not settings are left to the caller."""
    return Config(**given_settings(flags))


def given_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """From the flags and their config file, not yet checked."""
    given = _settings_in(flags)
    from_file = _settings_in(_read_config_file(Path(flags["config"]))) if flags.get("config") else {}
    for pair in RIVALS:
        if given.keys() & set(pair):
            from_file = {name: value for name, value in from_file.items() if name not in pair}
    if "dataset" in given:
        from_file |= {"train_file": (), "validation_file": ()}
    return from_file | given


def is_on(flags: dict[str, Any], name: str) -> bool:
    word = str(flags.get(name, False)).lower()
    if word not in BOOLEAN_WORDS:
        raise InputError(f"--{name} is {flags[name]!r}, but it must be true or false.")
    return BOOLEAN_WORDS[word]


def _settings_in(values: dict[str, Any]) -> dict[str, Any]:
    settings = {_NAMES[name]: value for name, value in values.items() if name in _NAMES}
    precisions = {precision for name, precision in _PRECISION_SWITCHES.items() if is_on(values, name)}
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
    """The default model, and the one in a run's saved settings, are where training starts from."""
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
        content = decoded(path.read_bytes(), str(path)).text
        try:
            values = json.loads(content)
        except ValueError:
            # Every value stays text, so that a run named 007 or no keeps its name.
            values = yaml.load(content, _TextLoader)
    except OSError as error:
        raise InputError(f"Cannot read {flag} {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is neither YAML nor JSON: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must map settings to values, as in `learning_rate: 3e-5`.")
    return {str(name).replace("-", "_"): value for name, value in values.items()}


def setting_named(name: str, source: str) -> str:
    """The setting's own name, from that or an alias."""
    if (plain := name.replace("-", "_")) not in _NAMES:
        raise InputError(f"{source} has the unknown setting {name}. {_advice(plain, list(_NAMES))}")
    return _NAMES[plain]


def _read_config_file(path: Path) -> dict[str, Any]:
    values = read_settings_file(path, "--config")
    known = [*_NAMES, *_PRECISION_SWITCHES, *_ALWAYS_ON]
    for name in values:
        if name not in known:
            raise InputError(f"{path} has the unknown setting {name}. {_advice(name, known)}")
    return values


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _advice(name: str, known: list[str]) -> str:
    if name in _EQUIVALENTS:
        return _EQUIVALENTS[name]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
