"""Hashes the files that a search names, since a file can be edited and keep its name."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.data.selection import data_files
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.model.config_fields import decisive_fields
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.record import RECORD
from squad_job.runtime.files import fingerprint, list_folder, sha256_of
from squad_job.search.space import Choice
from squad_job.search.trial import Search

DATA_SETTINGS = ("train_file", "validation_file")
_RUN_SETTINGS = {each.name for each in fields(Config) if each.metadata["role"] in ("course", "judging")}


def contents_of(search: Search, *, knows_data: bool) -> dict[str, Any]:
    """Describes the search's local models, tokenizers and data. Each key is the entry's name in an error message."""
    contents: dict[str, Any] = {}
    own_tokenizer = None in _values(search, "tokenizer_name")
    for flag in ("model_name_or_path", "tokenizer_name", "teacher"):
        for name in (name for name in _values(search, flag) if name and Path(name).is_dir()):
            is_the_model = flag == "model_name_or_path" and flag not in search.space
            label = f"--{flag}" if is_the_model else f"--{flag} {name}"
            with suppress(*[InputError] * (flag in search.space)):  # A bad choice fails only its own trials.
                if flag != "tokenizer_name":
                    contents |= _model_settings(name, label)
                    if not is_the_model:  # whose weights stand for its name among the settings
                        contents[f"the content of {label}"] = weights_in(Path(name))
                if flag != "model_name_or_path" or own_tokenizer:
                    contents[f"the tokenizer of {label}"] = _shown(TextEncoder(ModelFiles(name).tokenizer()).behaviour)
    for flag in () if knows_data else DATA_SETTINGS:
        named: dict[str, Any] = {flag: tuple(filter(None, _values(search, flag)))}
        for path in filter(Path.is_file, map(Path, data_files(Config(**named)))):
            contents[f"the content of --{flag} {path}"] = _shown(sha256_of(path))
    return contents


def weights_in(folder: Path) -> str:
    files = [path for path in list_folder(folder) if path.suffix in (".safetensors", ".h5")]
    return _shown(fingerprint(list(map(sha256_of, files))))


def _values(search: Search, flag: str) -> list[Any]:
    """Lists every value of the setting that a trial may get."""
    choice = search.space.get(flag)
    values = choice.values if isinstance(choice, Choice) else [search.settings.get(flag)]
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _model_settings(name: str, label: str) -> dict[str, Any]:
    files = ModelFiles(name)
    config = decisive_fields(files.config().to_dict())
    trained_with = files.record().get("settings", {})
    return {f"{key} in the config.json of {label}": value for key, value in config.items()} | {
        f"{key} in the {RECORD} of {label}": value for key, value in trained_with.items() if key in _RUN_SETTINGS
    }


def _shown(digest: str) -> str:
    return f"sha256 {digest[:16]}"
