"""Copies of Hub models in the job's cache, for hosts that cannot reach the Hub.

Each commit has a folder of its own, as a run that began with one must be able to resume with it.
"""

import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from squad_job.data.cache.checksums import CHECKSUMS, is_intact, write_checksums
from squad_job.runtime.files import fingerprint, list_folder, read_json, whole_folder, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # Part of the folder's name: a later release makes its own copy.
_REVISIONS = "revisions.json"  # from what was asked for to its commit


def find_copy(cache_dirs: Sequence[Path], name: str, revision: str | None, *, weights: bool) -> Path | None:
    """Returns the folder of an intact copy, which is named after its commit, or None."""
    for home in (_home(cache_dir, name, has) for cache_dir in cache_dirs for has in dict.fromkeys([weights, True])):
        commits = _commits(home)
        commit = revision if revision in [path.name for path in list_folder(home)] else commits.get(revision or "main")
        if commit and _is_usable(home / commit):
            return home / commit
    return None


def store_copy(cache_dir: Path, name: str, revision: str | None, files: Sequence[Path], *, weights: bool) -> Path:
    """Copies `files`, which lie in the Hub cache's folder for one commit, and returns the copy's folder."""
    home, commit = _home(cache_dir, name, weights), files[0].parent.name
    if not _is_usable(home / commit):  # Otherwise a job may be reading it.
        with whole_folder(home / commit) as folder:
            for path in files:
                shutil.copyfile(path, folder / path.name)
            write_checksums(folder)
    write_json(home / _REVISIONS, _commits(home) | {revision or "main": commit})
    return home / commit


def _is_usable(copy: Path) -> bool:
    """Tells whether the copy exists and matches its checksums. An old copy has none, and is trusted."""
    if (copy / CHECKSUMS).exists() and not is_intact(copy):
        log.warning("%s is damaged, so it is not used. The prepare command replaces it", copy)
        return False
    return copy.is_dir()


def _commits(home: Path) -> dict[str, str]:
    return read_json(home / _REVISIONS) if (home / _REVISIONS).is_file() else {}


def _home(cache_dir: Path, name: str, weights: bool) -> Path:
    plain = re.sub(r"[^A-Za-z0-9.-]+", "--", name)[-80:]
    return cache_dir / ("models" if weights else "tokenizers") / f"{plain}-{fingerprint([FORMAT_VERSION, name])[:8]}"
