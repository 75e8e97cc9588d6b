"""The record that our checkpoints and exports keep of the run that made them."""

from pathlib import Path
from typing import Any

from squad_job.errors import InputError
from squad_job.runtime.files import read_json, require_known_version, write_json
from squad_job.version import VERSION

RECORD = "squad_job.json"
FORMAT_VERSION = 1
_MAPPINGS = ("base_model", "course", "judging", "settings", "results", "architecture", "score_warnings", "onnx")
RUN_CONFIG, CARD, CALIBRATION = "run_config.json", "README.md", "calibration.json"  # which lie beside it


def read_record(path: Path | None) -> dict[str, Any]:
    record = read_json(path) if path and path.is_file() else {}
    if not isinstance(record, dict) or not all(isinstance(record.get(part, {}), dict) for part in _MAPPINGS):
        raise InputError(f"{path} is not the record of a run. Move it away.")
    if path:
        require_known_version(path, record.get("format_version", 0), FORMAT_VERSION)
    return record


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / RECORD, record | {"format_version": FORMAT_VERSION, "release": VERSION})
