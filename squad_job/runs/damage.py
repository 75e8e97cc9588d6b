"""Finds missing, damaged and replaced files in a finished run's output folder."""

import enum
from pathlib import Path

from safetensors import SafetensorError

from squad_job.errors import InputError
from squad_job.model.files.record import RunRecord
from squad_job.model.files.tensors import WEIGHTS, read_metadata
from squad_job.runtime.files import checksum_of, read_json


class Damage(enum.Enum):
    MISSING = "missing"
    UNREADABLE = "damaged"
    CHANGED = "damaged or replaced"


def damaged_files(folder: Path, record: RunRecord) -> dict[str, Damage]:
    return {name: damage for name in record["files"] if (damage := _damage_to(folder / name, record))}


def set_changed_weights_aside(folder: Path, record: RunRecord) -> Path | None:
    """Renames weights that have changed but still load, as they may be the user's work. Returns the new path."""
    path = folder / WEIGHTS
    if _damage_to(path, record) is not Damage.CHANGED:
        return None
    return path.replace(folder / f"{WEIGHTS}.changed-{checksum_of(path):08x}")


def _damage_to(path: Path, record: RunRecord) -> Damage | None:
    if not path.is_file():
        return Damage.MISSING
    try:
        if path.suffix == ".json":
            read_json(path)
        elif path.suffix == ".safetensors":
            read_metadata(path)  # It checks the file's length too.
    except (InputError, OSError, SafetensorError):
        return Damage.UNREADABLE
    is_changed = path.name == WEIGHTS and record.get("weights_checksum") not in (None, checksum_of(path))
    return Damage.CHANGED if is_changed else None
