"""Reads and writes files so that each output appears whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.errors import InputError, JobError

PARTIAL = ".partial"
STAGING = "outputs"
CHECKSUMS = "checksums.json"


def require_writable(folder: Path, flag: str) -> None:
    """Checks that `folder` can be made and written to, and leaves nothing behind."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=existing):
            pass
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({existing}: {error.strerror}). Give {flag} a folder that you can write to."
        ) from None


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def checksum_of(path: Path) -> int:
    """Returns a file's CRC-32, which is several times faster than a hash. It guards against damage, not forgery."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def fingerprint(value: Any) -> str:
    """Returns the sha256 of a JSON-like value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_json(path: Path, as_text: Callable[[bytes], str | bytes] = bytes) -> Any:
    try:
        return json.loads(as_text(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). If it was cut short, copy it again.") from None


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as partial:
        # A lone surrogate in a user's text becomes the escape that JSON reads back.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    with _partial_beside(path) as partial:
        yield partial
        _sync(partial)
        partial.replace(path)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill, which then takes the place of `path`."""
    with _partial_beside(path) as partial:
        partial.mkdir()
        yield partial
        for file in files_in(partial):
            _sync(file)
        remove_folder(path)
        try:
            partial.rename(path)
        except OSError:
            if not path.is_dir():  # Otherwise another job has just built the same cache entry.
                raise
        _sync(path.parent)


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder inside `folder`, for files that `move_files` then puts in place."""
    with _partial_beside(folder / STAGING, shown_as=folder) as partial:
        partial.mkdir()
        yield partial


def move_files(staging: Path, names: list[str], folder: Path) -> None:
    """Moves finished files in the given order, once all of them are on the disk."""
    for name in names:
        _sync(staging / name)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    _sync(folder)


def remove_folder(path: Path) -> None:
    """Removes a folder. It is renamed first, so that a kill never leaves half a folder under the real name."""
    renamed = _partial_name(path)
    try:
        path.rename(renamed)
    except FileNotFoundError:
        return
    _remove(renamed)


def remove_partials(folder: Path, name_pattern: str) -> None:
    """Clears what a killed job left half written, for the final names that match the regular expression."""
    partial = re.compile(rf"\.(?:{name_pattern})\.[0-9a-f]{{8}}{re.escape(PARTIAL)}", re.DOTALL)
    for path in list_folder(folder):
        if partial.fullmatch(path.name):
            _remove(path)


def list_folder(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def _partial_beside(path: Path, shown_as: Path | None = None) -> Iterator[Path]:
    partial = _partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
    except OSError as error:
        raise JobError(
            f"Could not write {shown_as or path}: {error.strerror or error}. "
            "Free some space there or fix the folder, then run the same command again."
        ) from error
    finally:
        _remove(partial)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def share_like_folder(path: Path) -> None:
    """Gives a file its folder's permissions, as some libraries make their files private whatever the umask."""
    path.chmod(path.parent.stat().st_mode & 0o666)


def files_in(folder: Path) -> list[Path]:
    """Lists a folder, without the marker files that come and go while SageMaker uploads it."""
    return [path for path in list_folder(folder) if not _is_a_marker(path)]


def names_under(folder: Path) -> list[str]:
    """Returns the relative paths of the files at any depth."""
    files = (path for path in folder.rglob("*") if path.is_file() and not _is_a_marker(path))
    return sorted(str(path.relative_to(folder)) for path in files)


def _is_a_marker(path: Path) -> bool:
    return path.suffix.startswith(".sagemaker-")


def write_checksums(folder: Path) -> None:
    write_json(folder / CHECKSUMS, {path.name: checksum_of(path) for path in files_in(folder)})


def is_intact(folder: Path) -> bool:
    try:
        listed = json.loads((folder / CHECKSUMS).read_bytes())
        return all(checksum_of(folder / name) == checksum for name, checksum in listed.items())
    except (OSError, ValueError, AttributeError):
        return False


def require_known_version(path: Path, version: Any, latest: int) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so squad_job did not write it. Move it away.")
    if version > latest:
        raise InputError(f"{path} has format version {version}, and this squad_job reads up to {latest}. Upgrade it.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
