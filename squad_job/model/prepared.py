"""Copies of Hub models in the job's cache, for hosts that cannot reach the Hub."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from squad_job.files import fingerprint, read_json, whole_folder, write_json

FORMAT_VERSION = 1  # Part of the folder's name: a later release makes its own copy.
_ORIGIN = "origin.json"


def find_copy(cache_dirs: Sequence[Path], name: str, revision: str | None) -> tuple[Path, str] | None:
    """The copy's folder and its commit."""
    for folder in (_folder(cache_dir, name) for cache_dir in cache_dirs):
        if (folder / _ORIGIN).is_file():
            origin = read_json(folder / _ORIGIN)
            if revision in (origin["asked_for"], origin["commit"]):
                return folder, origin["commit"]
    return None


def store_copy(cache_dir: Path, name: str, revision: str | None, commit: str, files: Sequence[Path]) -> Path:
    target = _folder(cache_dir, name)
    names = {path.name for path in files}
    # A job may be reading a copy that is already right.
    if find_copy([cache_dir], name, revision) != (target, commit) or not names <= {p.name for p in target.iterdir()}:
        with whole_folder(target) as folder:
            for path in files:
                shutil.copyfile(path, folder / path.name)
            write_json(folder / _ORIGIN, {"name": name, "asked_for": revision, "commit": commit})
    return target


def _folder(cache_dir: Path, name: str) -> Path:
    return (
        cache_dir
        / "models"
        / f"{re.sub(r'[^A-Za-z0-9.-]+', '--', name)[-80:]}-{fingerprint([FORMAT_VERSION, name])[:8]}"
    )
