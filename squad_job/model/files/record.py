"""The record that our checkpoints and exports keep of the run that made them.

An output folder gets uploaded, so its record has two files: a public one, and a sibling with what that leaves out.
"""

import re
from pathlib import Path
from typing import Any

from squad_job.config.private import private_sibling
from squad_job.errors import InputError
from squad_job.model.files.manifest import OPTIMIZER
from squad_job.model.files.public_record import public_record
from squad_job.runtime.files import fingerprint, read_json, remove_partials, require_known_version, write_json
from squad_job.version import VERSION

RECORD = "squad_job.json"
FORMAT_VERSION = 2
_IN_ONE_FILE = 1  # the version of a checkpoint's record, which has no private sibling
_MAPPINGS = ("base_model", "course", "judging", "settings", "results", "architecture", "score_warnings", "onnx")
RUN_CONFIG, CARD, CALIBRATION = "run_config.json", "README.md", "calibration.json"  # which lie beside it


def read_record(path: Path | None) -> dict[str, Any]:
    """Returns the record, with its private part if that lies beside it."""
    if not (path and path.is_file()):
        return {}
    record = read_json(path)
    if not isinstance(record, dict) or not all(isinstance(record.get(part, {}), dict) for part in _MAPPINGS):
        raise InputError(f"{path} is not the record of a run. Move it away.")
    require_known_version(path, record.get("format_version", 0), FORMAT_VERSION)
    return _merged(record, _private_part(path, record))


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Writes the private file first. It keeps the part of the record that is being replaced, in case of a kill."""
    path = folder / RECORD
    if (folder / OPTIMIZER).exists():  # a checkpoint, which is never uploaded
        write_json(path, record | {"format_version": _IN_ONE_FILE, "release": VERSION})
        return
    record = record | {"format_version": FORMAT_VERSION, "release": VERSION, "id": None}
    public = public_record(record)
    record["id"] = public["id"] = fingerprint(public)[:16]
    earlier = read_json(path) if path.is_file() else {}
    parts = {earlier["id"]: part} if (part := _private_part(path, earlier)) else {}
    parts[public["id"]] = _difference(record, public)
    remove_partials(folder, re.escape(private_sibling(path).name))
    write_json(private_sibling(path), parts)
    write_json(path, public)


def _private_part(path: Path, public: dict[str, Any]) -> dict[str, Any]:
    """Returns nothing if the sibling is another record's, as after a download into the same folder."""
    if not ("id" in public and (sibling := private_sibling(path)).is_file()):
        return {}
    parts = read_json(sibling)
    if not isinstance(parts, dict) or not all(isinstance(part, dict) for part in parts.values()):
        raise InputError(f"{sibling} is not the private part of a run's record. Move it away.")
    return parts.get(str(public["id"]), {})


def _difference(whole: dict[str, Any], public: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _difference(value, public[key]) if isinstance(public.get(key), dict) else value
        for key, value in whole.items()
        if key not in public or public[key] != value
    }


def _merged(public: dict[str, Any], private: dict[str, Any]) -> dict[str, Any]:
    return public | {
        key: _merged(public[key], value) if isinstance(public.get(key), dict) and isinstance(value, dict) else value
        for key, value in private.items()
    }
