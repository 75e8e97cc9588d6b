"""Decides where the job's files go by default, and keeps local paths out of the files that are uploaded."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from squad_job.config.groups import PathSettings
from squad_job.errors import InputError
from squad_job.runtime.files import read_json, require_writable, write_json

SQUAD_FOLDER, TFDS_FOLDER = "squad_data", "tensorflow_datasets"  # under the prefix
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
NAMED_SET = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)  # NAME=FILE
_NAME_HASH = re.compile(r"-(?!20\d\d[01]\d[0-3]\d)[0-9a-f]{8}(?=[-,]|$)")  # but not a date
PRIVATE = "eval_private_"  # The manual's upload command leaves out eval_*.
FOLDER_SETTINGS = ("fsx_prefix", "output_dir", "checkpoint_dir", "logging_dir", "cache_dir")
_FILE_SETTINGS = ("train_file", "validation_file", "calibration", "fit_ensemble", "resume_from_checkpoint")
_MODEL_SETTINGS = ("model_name_or_path", "tokenizer_name", "teacher", "ensemble")


def sagemaker_root() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


def is_synced_by_sagemaker(folder: Path) -> bool:
    """Tells whether SageMaker uploads this folder. It does not upload `input`, where FSx is mounted."""
    folder, root = folder.absolute(), sagemaker_root()
    return folder.is_relative_to(root) and not folder.is_relative_to(root / "input")


def prefix_of(settings: PathSettings) -> Path:
    if settings.fsx_prefix:
        return Path(settings.fsx_prefix).expanduser()
    channel = os.environ.get("SM_CHANNEL_TRAINING", "/opt/ml/input/data/training")
    return next((path for path in (Path(channel), Path("/fsx")) if path.is_dir()), Path("runs"))


def cache_dir_of(settings: PathSettings) -> Path:
    """Returns the local cache. A cache on S3 has one too, for the ranks to memory-map."""
    return given_or(None if shared_cache_of(settings) else settings.cache_dir, prefix_of(settings) / "cache")


def readable_caches_of(settings: PathSettings) -> list[Path]:
    """Lists the cache to write to and then the prefix's own, which may be filled already but read-only."""
    return list(dict.fromkeys([cache_dir_of(settings), prefix_of(settings) / "cache"]))


def shared_cache_of(settings: PathSettings) -> str | None:
    return settings.cache_dir if (settings.cache_dir or "").startswith("s3://") else None


def given_or(given: str | None, default: Path) -> Path:
    return Path(given).expanduser() if given else default


def identity_of(name: str) -> str:
    """Makes a local path absolute. It does not resolve links, as clusters mount one disk in many ways."""
    return os.path.abspath(name) if os.path.exists(name) else name  # noqa: PTH100, PTH110


def without_folders(name: str) -> str:
    """Returns the base name of a local path or an s3:// URL, and leaves a name on the Hub as it is."""
    return name if _HUB_NAME.fullmatch(name) and not os.path.exists(name) else base_name(name)  # noqa: PTH110


def base_name(name: str) -> str:
    """Returns the last part of a path or a URL, for a file that is published. NAME=FILE keeps its NAME."""
    named = None if os.path.exists(name) else NAMED_SET.fullmatch(name)  # noqa: PTH110
    set_name, path = (f"{named[1]}=", named[2]) if named else ("", name)
    return set_name + without_hashes(Path(path).name or path)


def without_hashes(name: str) -> str:
    """Drops the hashes from a default run name, as they could confirm a guess at its paths or its examples."""
    return _NAME_HASH.sub("", name)


def slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._-")[:24] or "x"


def require_writable_cache(settings: PathSettings) -> None:
    is_own_folder = settings.cache_dir and not shared_cache_of(settings)
    require_writable(cache_dir_of(settings), "--cache_dir" if is_own_folder else "--fsx_prefix")


def private_sibling(path: Path) -> Path:
    """Returns the file that holds what `path` must not, because `path` is uploaded."""
    return path.with_name(PRIVATE + path.name)


def public_settings(settings: dict[str, Any], model_name: Callable[[str], str] = without_folders) -> dict[str, Any]:
    """Names files and local models by their base names, and leaves the job's folders at their defaults."""
    rules: dict[str, Callable[[str], str | None]] = {"run_name": without_hashes}
    rules |= dict.fromkeys(_FILE_SETTINGS, base_name) | dict.fromkeys(_MODEL_SETTINGS, model_name)
    rules |= dict.fromkeys(FOLDER_SETTINGS, lambda folder: folder if folder == base_name(folder) else None)

    def public(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [public(name, each) for each in value]
        return rules[name](value) if name in rules and isinstance(value, str) else value

    return {name: public(name, value) for name, value in settings.items()}


def without_path_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the paths from a model's or a tokenizer's config. transformers hands on those that it does not know."""
    return {
        name: value
        for name, value in fields.items()
        if not (name.endswith(("file", "path", "dir")) and isinstance(value, str) and value != without_folders(value))
    }


def write_settings(path: Path, settings: dict[str, Any]) -> None:
    """Writes the public settings to `path`, and the full ones beside it."""
    write_json(private_sibling(path), settings)
    write_json(path, public_settings(settings))


def with_full_paths(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Restores the paths in settings that were read from `path`. A value that the user has edited stays."""
    if not (sibling := private_sibling(path)).is_file():
        return settings
    if not isinstance(full := read_json(sibling), dict):
        raise InputError(f"{sibling} does not hold a run's settings. Move it away.")
    # From another working folder, the relative path of a model looks like a name on the Hub.
    written = public_settings(full), public_settings(full, base_name)
    return settings | {name: full[name] for name in full if any(settings.get(name, ...) == w[name] for w in written)}
