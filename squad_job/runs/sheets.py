"""Puts a sheet that people are meant to correct into a folder, without ever replacing their corrections."""

import logging
from collections.abc import Collection
from itertools import count
from pathlib import Path

from squad_job.config.paths import private_sibling
from squad_job.errors import InputError
from squad_job.runtime.files import move_files, read_json, require_known_version, sha256_of, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def is_a_sheet(name: str) -> bool:
    return name.endswith("_review.csv")


def place_sheet(staged: Path, folder: Path, inputs: Collection[str]) -> None:
    """Moves the sheet in. If the one that is there was edited, or is among the `inputs`, this one gets a number.

    A file beside it has the hashes of the sheets as they were written. One that it does not list counts as edited.
    """
    ledger = private_sibling(folder / staged.name).with_suffix(".json")
    written, own = _hashes_in(ledger), sha256_of(staged)
    in_use = {Path(name).expanduser().resolve() for name in inputs}
    for number in count(1):
        path = folder / (staged.name if number == 1 else f"{staged.stem}-{number}{staged.suffix}")
        found = sha256_of(path) if path.is_file() else None
        if found == own or not path.exists() or (found in written and path.resolve() not in in_use):
            break
    write_json(ledger, {"format_version": FORMAT_VERSION, "sha256": sorted({*written, own})})
    if number > 1:
        log.warning("%s is edited or in use, so it stays, and the new sheet is %s", folder / staged.name, path.name)
    move_files(staged.parent, [staged.rename(staged.with_name(path.name)).name], folder)


def _hashes_in(ledger: Path) -> list[str]:
    """Returns the hashes of the sheets that were written. If they cannot be read, no sheet is replaced."""
    try:
        saved = read_json(ledger)
        require_known_version(ledger, saved["format_version"], FORMAT_VERSION)
        return list(map(str, saved["sha256"]))
    except (InputError, KeyError, TypeError):
        return []
