"""Keeps search.json, which marks a folder as a search's, and holds what a resume must not change."""

import json
import logging
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.runs import migrate
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.comparing import differences
from squad_job.runtime.files import remove_folder, require_writable, write_json
from squad_job.search.conclusion import BEST_CONFIG
from squad_job.search.contents import DATA_SETTINGS, contents_of, weights_in
from squad_job.search.optuna import STUDY
from squad_job.search.space import PER_TRIAL_SETTINGS
from squad_job.search.trial import FORMAT_VERSION, Search, read_versioned

log = logging.getLogger(__name__)

RECORD = "search.json"
_OWN_NAMES = (BEST_CONFIG, STUDY, "trials", "inputs", "ray")
_FREE_TO_CHANGE = (
    *("report_to", "log_model", "disable_tqdm", "stall_timeout", "logging_steps"),
    *("checkpoint_frequency", "checkpoint_minutes", "save_total_limit"),
)
_NAMES_IN_MESSAGES = {"data": "the hash of the questions (--train_file, --validation_file)"} | {
    name: f"--{name}" for name in ("backend", "trial_scheduler", "metric", "direction", "ranks_per_trial")
}
_MOST_SHOWN = 10
# The model decides the other settings, so one of those that is not given differs from any value.
_FIXED_DEFAULTS = {each.name: each.default for each in fields(Config) if not each.metadata["inherited"]}


def require_own_folder(folder: Path) -> None:
    require_writable(folder, "--output_dir")
    taken = [name for name in _OWN_NAMES if (folder / name).exists()]
    if taken and not (folder / RECORD).exists():
        raise InputError(f"{folder / taken[0]} is not from a search. Choose another --output_dir.")


def stored_record(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / RECORD) if (folder / RECORD).exists() else {}


def mark_folder(folder: Path) -> None:
    """Marks the folder as a search's, so that a kill before the full record is written leaves it usable."""
    if not (folder / RECORD).exists():
        write_json(folder / RECORD, {"format_version": FORMAT_VERSION})


def claim_folder(search: Search, facts: dict[str, Any], code: CodeIdentity, config: Config) -> Search:
    """Records the search in its folder, or refuses a folder that holds another. Returns it with its defaults' version.

    `facts` are what a resume must keep beside the search's own fields.
    """
    record = (
        code.course
        | code.judging
        | facts
        | {
            "metric": search.metric,
            "direction": "maximize" if search.maximise else "minimize",
            "ranks_per_trial": search.ranks,
            "space": {name: asdict(values) for name, values in search.space.items()},
            "settings": _settings_to_keep(search.settings, knows_data="data" in facts),
            "contents": contents_of(search, knows_data="data" in facts),
        }
    )
    record, path = json.loads(json.dumps(record)), search.folder / RECORD
    earlier = migrate.upgraded_search_record({} if config.restart else read_versioned(path), record["settings"])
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
    if not (changed := _differences(earlier, record)):
        return
    may_be_upgrade = migrate.earlier_release(earlier) and not _differences(
        earlier, record | {"data": earlier.get("data")}
    )
    if not (may_be_upgrade and accepts_other_data):
        advice = migrate.advice_on_other_data(earlier, folder) if may_be_upgrade else ""
        raise InputError(
            f"{folder} holds another search: {'; '.join(changed)}. Restore that to resume it, choose another "
            f"--output_dir, or pass --restart to discard it.{advice}"
        )
    log.warning(
        "An earlier release began this search, and its data now reads differently. It goes on, but the earlier "
        "trials' scores may not compare with the later ones"
    )


def _settings_to_keep(settings: dict[str, Any], *, knows_data: bool) -> dict[str, Any]:
    """Returns the settings that a resume must keep. Data and a model's folder count by content, so they may move."""
    free = (*PER_TRIAL_SETTINGS, *_FREE_TO_CHANGE, *(DATA_SETTINGS if knows_data else ()))
    kept = {name: value for name, value in settings.items() if name not in free}
    if (model := kept.get("model_name_or_path")) and Path(model).is_dir():
        kept["model_name_or_path"] = weights_in(Path(model))
    return kept


def _differences(earlier: dict[str, Any], record: dict[str, Any]) -> list[str]:
    """Describes how two records differ. A key or a content that the earlier one lacks is ignored."""
    now = _entries(record)
    contents = {name: earlier.get("contents", {}).get(name, value) for name, value in record["contents"].items()}
    before = _entries({key: earlier.get(key, value) for key, value in record.items()} | {"contents": contents})
    unset = dict.fromkeys(before | now)
    changed = list(differences(unset | before, unset | now).values())
    return changed if len(changed) <= _MOST_SHOWN else [*changed[:_MOST_SHOWN], "and more"]


def _entries(record: dict[str, Any]) -> dict[str, Any]:
    """Flattens a record, with each entry under its name in a message."""
    nested = ("space", "settings", "contents")
    entries = {_NAMES_IN_MESSAGES.get(key, key): value for key, value in record.items() if key not in nested}
    entries |= {f"{name} in the space": values for name, values in record["space"].items()}
    return entries | json.loads(json.dumps(_FIXED_DEFAULTS)) | record["settings"] | record["contents"]
