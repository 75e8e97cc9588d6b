"""Checks the names and links in a model's files, which may come from an untrusted source."""

import re
from pathlib import Path

from squad_job.errors import InputError, clipped

_LONGEST_NAME = 240  # bytes: what file systems allow, less room for a suffix
# The Hub's cache and DVC link to files that are named by a hash of their content. git-annex puts the size first.
_HASH = re.compile(r"[0-9a-f]{30,}|[A-Z0-9]+-s\d+--.+")


def is_file_name(name: object) -> bool:
    """Tells whether the name, joined to a folder, is that of a file in the folder itself."""
    if not isinstance(name, str) or name in ("", ".", "..") or not name.isprintable():
        return False
    return "/" not in name and len(name.encode()) <= _LONGEST_NAME


def require_file_name(name: object, listed_in: Path) -> str:
    if not is_file_name(name):
        raise InputError(
            f"{listed_in} lists {clipped(repr(name))}, but it may name only files in its own folder. If you trust the "
            "model, put the file there and list its bare name."
        )
    return str(name)


def require_no_link_to_another_file(path: Path) -> None:
    """Refuses a link to a file of another name, whose content an export would then publish."""
    target = path.resolve()
    if target.name != path.name and not _HASH.fullmatch(target.name):
        raise InputError(
            f"{path} is a link to {target}, which would be copied into the outputs. If that is the right file, put a "
            "copy of it in place of the link."
        )
