"""Writes and checks a checkpoint's manifest, which lists the size and hash of each of its files."""

import json
from pathlib import Path

from squad_job.errors import InputError
from squad_job.model.files.names import is_file_name
from squad_job.runtime.files import files_in, fingerprint, require_known_version, sha256_of, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SUFFIX = ".ckpt"
STATE = "state.json"
OPTIMIZER = "optimizer.safetensors"
ADAPTER = "adapter_model.safetensors"
_REQUIRED = ({STATE, OPTIMIZER, "model.safetensors", "config.json"}, {STATE, OPTIMIZER, ADAPTER})


def write_manifest(folder: Path) -> None:
    files = {path.name: {"bytes": path.stat().st_size, "sha256": sha256_of(path)} for path in files_in(folder)}
    manifest = {"format_version": FORMAT_VERSION, "files": files}
    write_json(folder / MANIFEST, manifest | {"sha256": fingerprint(manifest)})


def damage_in(folder: Path) -> str | None:
    """Describes what is wrong with a checkpoint, or returns None. Files that the manifest does not list are ignored."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        # Checked first, so that a flipped bit is not taken for a later format.
        if manifest.pop("sha256") != fingerprint(manifest):
            raise ValueError
        version, files = manifest["format_version"], manifest["files"]
        require_known_version(folder, version, FORMAT_VERSION)
        if not any(files.keys() >= required for required in _REQUIRED) or not all(map(is_file_name, files)):
            raise ValueError
        for name, listed in files.items():
            if not (folder / name).is_file():
                return f"{name} is missing"
            if (size := (folder / name).stat().st_size) != listed["bytes"]:
                return f"{name} has {size} bytes instead of {listed['bytes']}"
        changed = next((name for name, listed in files.items() if sha256_of(folder / name) != listed["sha256"]), None)
    except OSError as error:
        return f"{Path(error.filename or folder).name} cannot be read: {error.strerror}"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} is not valid"
    return f"{changed} does not match its checksum" if changed else None


def require_whole(folder: Path) -> None:
    if damage := damage_in(folder):
        raise InputError(f"{folder} is not a whole checkpoint: {damage}. Use an earlier one, or copy it again.")


def require_model_if_checkpoint(name: str) -> None:
    """Refuses a --model that is a damaged checkpoint, or one with only LoRA's weights."""
    folder = Path(name)
    if folder.is_dir() and (folder.suffix == SUFFIX or (folder / OPTIMIZER).exists()):
        require_whole(folder)
    if (folder / ADAPTER).is_file() and not (folder / "config.json").is_file():
        raise InputError(
            f"{folder} holds only adapters. Use the run's output folder, which has them merged into the model."
        )
