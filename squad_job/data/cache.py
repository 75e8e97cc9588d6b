"""Keeps windows and teachers' logits on the disk, where every rank memory-maps them, and on S3 for a team."""

import io
import logging
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from squad_job.data import s3
from squad_job.data.examples import Example
from squad_job.errors import InputError, JobError, count_of
from squad_job.runtime.files import (
    fingerprint,
    is_intact,
    list_folder,
    whole_folder,
    write_checksums,
)

log = logging.getLogger(__name__)

# Both are part of the cache keys: raise one when the same inputs would give other windows or logits.
_WINDOWS_VERSION, _LOGITS_VERSION = 4, 2
_LOGIT_ARRAYS = ("windows", "logits")
_WINDOWS_A_BLOCK = 4096


class Windowing(Protocol):
    """Turns a task's examples into windows, which have a length, `lengths` in tokens, and `loss_terms(chosen)`."""

    windows_class: ClassVar[Any]  # a dataclass, whose array fields are cached

    @property
    def identity(self) -> list[object]:
        """Lists all that decides the windows, apart from the examples. It is part of the cache key."""

    def make(self, examples: Sequence[Example]) -> Any: ...

    def wrap(self, arrays: dict[str, np.ndarray]) -> Any: ...


class WindowCache:
    """Reads from any of `cache_dirs`, and writes to the first."""

    def __init__(self, cache_dirs: Sequence[Path], windowing: Windowing, shared_url: str | None = None) -> None:
        self._folders = [cache_dir / "windows" for cache_dir in cache_dirs]
        self.windowing = windowing
        self._names = [each.name for each in fields(windowing.windows_class) if each.type is np.ndarray]
        self._shared_url = shared_url

    def key_for(self, data_digest: str) -> str:
        return fingerprint([_WINDOWS_VERSION, data_digest, *self.windowing.identity])[:32]

    def open(self, key: str) -> Any:
        """Returns the cached windows, or None if the entry is missing or damaged."""
        for folder in self._folders:
            if arrays := _map_arrays(folder / key, self._names):
                return self.windowing.wrap(arrays)
        return None

    def prepare(self, examples: Sequence[Example], data_digest: str, *, overwrite: bool = False) -> str:
        """Makes sure that the cache holds the windows of these examples, which have this digest. Returns their key."""
        key = self.key_for(data_digest)
        folder = self._folders[0] / key
        if not overwrite and self.open(key) is not None:
            return key
        url = self._shared_url and f"{self._shared_url.rstrip('/')}/windows/{key}.npz"
        arrays = fetched = _fetch_arrays(url, self._names) if url and not overwrite else None
        if not arrays:
            if not overwrite and folder.exists():
                log.warning("%s is damaged, so it is built again", folder)
            log.info("Tokenizing %s", count_of(len(examples), "question"))
            windows = self.windowing.make(examples)
            arrays = {name: getattr(windows, name) for name in self._names}
        if overwrite or self.open(key) is None:  # Another job may have built it meanwhile, and be opening it.
            _write_arrays(folder, arrays)
        if url and not fetched:
            _share_arrays(url, arrays, "windows")
        return key


class TeacherCache:
    """Stores logits in parts: folders of window indices and their logits end to end. It writes to the first cache."""

    def __init__(self, cache_dirs: Sequence[Path], identity: Any, lengths: np.ndarray, shared_url: str | None) -> None:
        key = fingerprint([_LOGITS_VERSION, identity])[:32]
        self._url = shared_url and f"{shared_url.rstrip('/')}/teachers/{key}"
        self._folders = [cache_dir / "teachers" / key for cache_dir in cache_dirs]
        self._lengths = lengths
        self._parts: list[np.ndarray] = []  # each [tokens, 2]
        self._places = np.full((len(lengths), 2), -1, np.int64)  # each window's part and first token, or -1 if uncached
        for folder in self._folders:
            for part in list_folder(folder):
                self._open(part)

    def __getitem__(self, index: int) -> np.ndarray:  # [2, length]
        part, first = self._places[index]
        return self._parts[part][first : first + self._lengths[index]].T

    def lacks(self, indices: np.ndarray) -> np.ndarray:
        return self._places[indices, 0] < 0

    def add(self, indices: np.ndarray, logits: Sequence[np.ndarray]) -> None:
        self._store(_packed(indices, logits))

    def fetch(self, wanted: np.ndarray) -> None:
        """Downloads missing logits from S3. Each object holds a fixed block of windows, so no listing is needed."""
        for block in np.unique(wanted[self.lacks(wanted)] // _WINDOWS_A_BLOCK) if self._url else ():
            if arrays := _fetch_arrays(f"{self._url}/{block}.npz", _LOGIT_ARRAYS):
                self._store(arrays)

    def share(self, added: np.ndarray) -> None:
        for block in np.unique(added // _WINDOWS_A_BLOCK) if self._url else ():
            indices = np.arange(block * _WINDOWS_A_BLOCK, min((block + 1) * _WINDOWS_A_BLOCK, len(self._lengths)))
            known = indices[~self.lacks(indices)]
            arrays = _packed(known, [self[n] for n in known])
            if not _share_arrays(f"{self._url}/{block}.npz", arrays, "teacher's logits"):
                return

    def _store(self, arrays: dict[str, np.ndarray]) -> None:
        part = self._folders[0] / fingerprint(arrays["windows"].tolist())[:16]
        if not self._open(part):  # Otherwise a rank that shares this disk has just written it.
            _write_arrays(part, arrays)
            if not self._open(part):
                raise JobError(f"The teacher's logits vanished from {part}. Choose another --cache_dir.")

    def _open(self, part: Path) -> bool:
        """Loads a part, and returns whether it could. One that is damaged or still being written counts as missing."""
        if part.name.startswith(".") or not (arrays := _map_arrays(part, _LOGIT_ARRAYS)):
            return False
        indices, lengths = arrays["windows"], self._lengths[arrays["windows"]]
        self._places[indices, 0], self._places[indices, 1] = len(self._parts), np.cumsum(lengths) - lengths
        self._parts.append(arrays["logits"])
        return True


def _packed(indices: np.ndarray, logits: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {"windows": indices, "logits": np.concatenate([each.T for each in logits])}


def _write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with whole_folder(folder) as partial:
        for name, array in arrays.items():
            np.save(partial / f"{name}.npy", array)
        write_checksums(partial)


def _map_arrays(folder: Path, names: Iterable[str]) -> dict[str, np.ndarray] | None:
    """Memory-maps the arrays. Returns None if the folder is missing or damaged."""
    if not is_intact(folder):
        return None
    try:  # Slicing a plain view is several times faster than slicing a memmap.
        return {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in names}
    except (OSError, ValueError, EOFError):  # Another job is replacing it.
        return None


def _fetch_arrays(url: str, names: Iterable[str]) -> dict[str, np.ndarray] | None:
    try:
        with np.load(io.BytesIO(s3.read_object(url)), allow_pickle=False) as archive:
            return {name: archive[name] for name in names}
    except s3.NoSuchObject:
        return None
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        log.warning("%s is damaged, so it is built again", url)
        return None


def _share_arrays(url: str, arrays: Mapping[str, np.ndarray], what: str) -> bool:
    """Uploads the arrays, and returns whether that worked. A user who may only read the bucket can still train."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := Path(folder) / "entry.npz", **arrays)  # type: ignore[arg-type]
            s3.write_object(url, path)
    except (InputError, OSError) as error:
        log.warning("The %s are cached on this host only. %s", what, error)
        return False
    return True
