"""What has become of a finished run's files."""

from pathlib import Path
from typing import Any

from squad_job.data.checksums import checksum_of
from squad_job.errors import InputError
from squad_job.files import read_json
from squad_job.model.tensor_files import is_readable
from squad_job.places import WEIGHTS


def losses_in(folder: Path, record: dict[str, Any]) -> dict[str, str]:
    """A phrase for each file that is missing or damaged."""
    states = {name: _state_of(folder / name, record) for name in record["files"]}
    return {name: f"{name} is {state}" for name, state in states.items() if state}


def _state_of(path: Path, record: dict[str, Any]) -> str | None:
    if not path.is_file():
        return "missing"
    if path.suffix == ".safetensors" and not is_readable(path):
        return "damaged"
    if path.name == WEIGHTS and record.get("weights_checksum") not in (None, checksum_of(path)):
        return "damaged or replaced"
    if path.suffix == ".json":
        try:
            read_json(path)
        except InputError:
            return "damaged"
    return None


def set_changed_weights_aside(folder: Path, record: dict[str, Any]) -> Path | None:
    """Weights that still load may be the user's own work."""
    path = folder / WEIGHTS
    if _state_of(path, record) != "damaged or replaced":
        return None
    return path.replace(folder / f"{WEIGHTS}.changed-{checksum_of(path):08x}")
