"""Writes and checks the checksums of cached files. A damaged file may keep its size and still load."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from squad_job.runtime.files import checksum_of, files_in, whole_folder, write_json

CHECKSUMS = "checksums.json"


def write_checksums(folder: Path) -> None:
    write_json(folder / CHECKSUMS, {path.name: checksum_of(path) for path in files_in(folder)})


def is_intact(folder: Path) -> bool:
    try:
        listed = json.loads((folder / CHECKSUMS).read_bytes())
        return all(checksum_of(folder / name) == checksum for name, checksum in listed.items())
    except (OSError, ValueError, AttributeError):
        return False


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with whole_folder(folder) as partial:
        for name, array in arrays.items():
            np.save(partial / f"{name}.npy", array)
        write_checksums(partial)


def map_arrays(folder: Path, names: Iterable[str]) -> dict[str, np.ndarray] | None:
    """Memory-maps the arrays. Returns None if the folder is missing or damaged."""
    if not is_intact(folder):
        return None
    try:  # Slicing a plain view is several times faster than slicing a memmap.
        return {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in names}
    except (OSError, ValueError, EOFError):  # Another job is replacing it.
        return None
