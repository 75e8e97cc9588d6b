"""search.json: whose a folder is, and what a resume must keep."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from squad_job.errors import InputError
from squad_job.files import fingerprint, list_folder, remove_folder, require_writable, sha256_of, write_json
from squad_job.search.conclusion import BEST_CONFIG
from squad_job.search.space import PLACES
from squad_job.search.trial import FORMAT_VERSION, Search, read_versioned

RECORD = "search.json"
_OWN_NAMES = (BEST_CONFIG, "study.db", "trials", "inputs", "ray")
_FREE_TO_CHANGE = (
    *("report_to", "log_model", "disable_tqdm", "stall_timeout", "logging_steps"),
    *("checkpoint_frequency", "checkpoint_minutes", "save_total_limit"),
)


def require_own_folder(folder: Path) -> None:
    require_writable(folder, "--output_dir")
    if (folder / RECORD).exists():
        read_versioned(folder / RECORD)
    elif taken := [name for name in _OWN_NAMES if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} is not from a search. Choose another --output_dir.")


def mark_folder(folder: Path) -> None:
    """It is then ours, whatever stops us before the record is whole."""
    if not (folder / RECORD).exists():
        write_json(folder / RECORD, {"format_version": FORMAT_VERSION})


def claim_folder(search: Search, facts: dict[str, Any], *, restart: bool) -> None:
    """`facts` are what a resume must keep beside the search's own fields."""
    record = facts | {
        "metric": search.metric,
        "direction": "maximize" if search.maximise else "minimize",
        "ranks_per_trial": search.ranks,
        "space": {name: asdict(values) for name, values in search.space.items()},
        "settings": _decisive(search.settings, knows_data="data" in facts),
    }
    record, path = json.loads(json.dumps(record)), search.folder / RECORD
    earlier = {} if restart else read_versioned(path)
    # A key that an earlier release did not write cannot differ.
    if changed := [
        f"{k} was {earlier[k]}, and is now {now}" for k, now in record.items() if earlier.get(k, now) != now
    ]:
        raise InputError(
            f"{search.folder} holds another search: {'; '.join(changed)}. Restore that to resume it, choose another "
            "--output_dir, or pass --restart to discard it."
        )
    if restart:
        for name in (BEST_CONFIG, "study.db"):
            (search.folder / name).unlink(missing_ok=True)
        remove_folder(search.folder / "trials")
    write_json(path, {"format_version": FORMAT_VERSION} | record)


def _decisive(settings: dict[str, Any], *, knows_data: bool) -> dict[str, Any]:
    """Data and a model's folder count by their content, so they may move."""
    free = (*PLACES, *_FREE_TO_CHANGE, *(("train_file", "validation_file") if knows_data else ()))
    decisive = {name: value for name, value in settings.items() if name not in free}
    if (model := decisive.get("model_name_or_path")) and Path(model).is_dir():
        weights = [path for path in list_folder(Path(model)) if path.suffix in (".safetensors", ".h5")]
        decisive["model_name_or_path"] = f"sha256 {fingerprint(list(map(sha256_of, weights)))[:16]}"
    return decisive
