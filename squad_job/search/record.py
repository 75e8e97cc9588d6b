"""Keeps search.json, which marks a folder as a search's, and holds what a resume must not change."""

import json
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.data.selection import data_files
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.record import RECORD
from squad_job.model.model_types import decisive_fields
from squad_job.runs import migrate
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.identity import differences
from squad_job.runtime.files import fingerprint, list_folder, remove_folder, require_writable, sha256_of, write_json
from squad_job.search.conclusion import BEST_CONFIG
from squad_job.search.optuna import STUDY
from squad_job.search.space import PER_TRIAL_SETTINGS, Choice
from squad_job.search.trial import FORMAT_VERSION, Search, read_versioned

_FILE = "search.json"
_OWN_NAMES = (BEST_CONFIG, STUDY, "trials", "inputs", "ray")
_FREE_TO_CHANGE = (
    *("report_to", "log_model", "disable_tqdm", "stall_timeout", "logging_steps"),
    *("checkpoint_frequency", "checkpoint_minutes", "save_total_limit"),
)
_NAMES_IN_MESSAGES = {"data": migrate.SEARCH_DATA} | {
    name: f"--{name}" for name in ("backend", "trial_scheduler", "metric", "direction", "ranks_per_trial")
}
_MOST_SHOWN = 10
# The model decides the other settings, so one of those that is not given differs from any value.
_DEFAULT_SETTINGS = {each.name: each.default for each in fields(Config) if not each.metadata["inherited"]}
_DATA_SETTINGS = ("train_file", "validation_file")
_RUN_SETTINGS = {each.name for each in fields(Config) if each.metadata["role"] in ("course", "judging")}


def require_own_folder(folder: Path) -> None:
    require_writable(folder, "--output_dir")
    taken = [name for name in _OWN_NAMES if (folder / name).exists()]
    if taken and not (folder / _FILE).exists():
        raise InputError(f"{folder / taken[0]} is not from a search. Choose another --output_dir.")


def stored_record(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / _FILE) if (folder / _FILE).exists() else {}


def mark_folder(folder: Path) -> None:
    """Marks the folder as a search's, so that a kill before the full record is written leaves it usable."""
    if not (folder / _FILE).exists():
        write_json(folder / _FILE, {"format_version": FORMAT_VERSION})


def claim_folder(search: Search, facts: dict[str, Any], code: CodeIdentity, config: Config) -> Search:
    """Records the search in its folder, or refuses a folder that holds another. Returns it with its defaults' version.

    `facts` are what a resume must keep beside the search's own fields.
    """
    record = code.course | code.judging | facts
    record |= {
        "metric": search.metric,
        "direction": "maximize" if search.maximise else "minimize",
        "ranks_per_trial": search.ranks,
        "space": {name: asdict(values) for name, values in search.space.items()},
        "settings": _settings_to_keep(search.settings, knows_data="data" in facts),
        "contents": _contents_of(search, knows_data="data" in facts),
    }
    record, path = json.loads(json.dumps(record)), search.folder / _FILE
    earlier = migrate.upgraded_search_record({} if config.restart else read_versioned(path), record)
    _require_same_search(earlier, record, search.folder, accepts_other_data=bool(config.resume_from_checkpoint))
    if config.restart:
        for name in (BEST_CONFIG, STUDY):
            (search.folder / name).unlink(missing_ok=True)
        remove_folder(search.folder / "trials")
    defaults = migrate.defaults_version_of(earlier)
    versions = {"format_version": FORMAT_VERSION, "data_rules": migrate.DATA_RULES, "defaults_version": defaults}
    write_json(path, versions | record | {"code": code.to_json()})
    return replace(search, defaults_version=defaults)


def _require_same_search(
    earlier: dict[str, Any], record: dict[str, Any], folder: Path, *, accepts_other_data: bool
) -> None:
    """Refuses a record that differs from the earlier one. A file that the earlier one has no hash of is let through."""
    contents = {name: earlier["contents"].get(name, value) for name, value in record["contents"].items()}
    defaults = _DEFAULT_SETTINGS | ({} if migrate.had_one_rate(earlier) else {"learning_rate": None})
    before = _entries({key: earlier[key] for key in record} | {"contents": contents}, defaults)
    now = _entries(record, defaults)
    unset = dict.fromkeys(before | now)
    changed = differences(unset | before, unset | now)
    advice = migrate.advice_on_other_data(earlier, folder, changed)
    if changed and not (advice and accepts_other_data):
        lines = [*changed.values()]
        shown = lines if len(lines) <= _MOST_SHOWN else [*lines[:_MOST_SHOWN], "and more"]
        raise InputError(
            f"{folder} holds another search: {'; '.join(shown)}. Restore that to resume it, choose another "
            f"--output_dir, or pass --restart to discard it.{advice}"
        )
    consequence = "It goes on, but the earlier trials' scores may not compare with the later ones."
    migrate.warn_of_excused("search", changed, consequence)


def _settings_to_keep(settings: dict[str, Any], *, knows_data: bool) -> dict[str, Any]:
    """Returns the settings that a resume must keep. Data and a model's folder count by content, so they may move."""
    free = (*PER_TRIAL_SETTINGS, *_FREE_TO_CHANGE, *(_DATA_SETTINGS if knows_data else ()))
    kept = {name: value for name, value in settings.items() if name not in free}
    if (model := kept.get("model_name_or_path")) and Path(model).is_dir():
        kept["model_name_or_path"] = _weights_in(Path(model))
    return kept


def _entries(record: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Flattens a search's record, to list how two differ. Its "contents" are the hashes of its models and files."""
    nested = ("space", "settings", "contents")
    entries = {_NAMES_IN_MESSAGES.get(key, key): value for key, value in record.items() if key not in nested}
    entries |= {f"{name} in the space": values for name, values in record["space"].items()}
    return entries | json.loads(json.dumps(defaults)) | record["settings"] | record["contents"]


def _contents_of(search: Search, *, knows_data: bool) -> dict[str, Any]:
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
                        contents[f"the content of {label}"] = _weights_in(Path(name))
                if flag != "model_name_or_path" or own_tokenizer:
                    contents[f"the tokenizer of {label}"] = _shown(TextEncoder(ModelFiles(name).tokenizer()).behaviour)
    for flag in () if knows_data else _DATA_SETTINGS:
        named: dict[str, Any] = {flag: tuple(filter(None, _values(search, flag)))}
        for path in filter(Path.is_file, map(Path, data_files(Config(**named)))):
            contents[f"the content of --{flag} {path}"] = _shown(sha256_of(path))
    return contents


def _weights_in(folder: Path) -> str:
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
