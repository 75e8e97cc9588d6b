"""Puts a sheet that people are meant to correct into a folder, without ever replacing their corrections."""

import logging
import re
from collections.abc import Collection
from itertools import count
from pathlib import Path

from squad_job.config.paths import private_sibling
from squad_job.errors import InputError
from squad_job.runtime.files import list_folder, move_files, read_json, require_known_version, sha256_of, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SHEET = re.compile(r"(eval(?:_.+)?)_review(?:-\d+)?\.csv")


def is_a_sheet(name: str) -> bool:
    return bool(_SHEET.fullmatch(name))


def place_sheet(staged: Path, folder: Path, inputs: Collection[str]) -> Path:
    """Moves the sheet in, and returns its path. It gets a number if the one there was edited, or is in `inputs`."""
    ledger = _ledger_of(folder / staged.name)
    written, own = _hashes_in(ledger), sha256_of(staged)
    for number in count(1):
        path = folder / (staged.name if number == 1 else f"{staged.stem}-{number}{staged.suffix}")
        if not path.exists() or _is_disposable(path, written, inputs) or (path.is_file() and sha256_of(path) == own):
            break
    write_json(staged.with_name(ledger.name), {"format_version": FORMAT_VERSION, "sha256": sorted({*written, own})})
    if number > 1:
        log.warning("%s is edited or in use, so it stays, and the new sheet is %s", folder / staged.name, path.name)
    move_files(staged.parent, [ledger.name, staged.rename(staged.with_name(path.name)).name], folder)
    return path


def remove_stale_sheets(folder: Path, inputs: Collection[str]) -> None:
    """Deletes the untouched sheets of sets whose scores have gone, as their answers are an earlier model's."""
    for path in list_folder(folder):
        if (found := _SHEET.fullmatch(path.name)) and not (folder / f"{found[1]}_results.json").exists():
            written = _hashes_in(_ledger_of(folder / f"{found[1]}_review.csv"))
            if _is_disposable(path, written, inputs):
                path.unlink()


def _is_disposable(sheet: Path, written: Collection[str], inputs: Collection[str]) -> bool:
    in_use = {Path(name).expanduser().resolve() for name in inputs}
    return sheet.is_file() and sheet.resolve() not in in_use and sha256_of(sheet) in written


def _ledger_of(sheet: Path) -> Path:
    """Returns the file with the hashes of the sheets as they were written. One that it lacks counts as edited."""
    return private_sibling(sheet).with_suffix(".json")


def _hashes_in(ledger: Path) -> list[str]:
    """Returns the hashes of the sheets that were written. If they cannot be read, no sheet is replaced."""
    try:
        saved = read_json(ledger)
        require_known_version(ledger, saved["format_version"], FORMAT_VERSION)
        return list(map(str, saved["sha256"]))
    except (InputError, KeyError, TypeError):
        return []
