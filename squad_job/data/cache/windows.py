"""Keeps tokenized windows on the disk, where every rank memory-maps them, and on S3 for a team to share."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from squad_job.data.cache.checksums import map_arrays, write_arrays
from squad_job.data.cache.shared import fetch_arrays, share_arrays
from squad_job.data.examples import Example
from squad_job.runtime.files import fingerprint

log = logging.getLogger(__name__)

# Part of the key: raise it when the same inputs would give other windows.
FORMAT_VERSION = 4


class Windowing(Protocol):
    """Turns a task's examples into windows, which have a length, `lengths` in tokens, and `loss_terms(chosen)`."""

    @property
    def arrays(self) -> Sequence[str]:
        """Names the windows' fields to store."""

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
        self._shared_url = shared_url

    def key_for(self, data_digest: str) -> str:
        return fingerprint([FORMAT_VERSION, data_digest, *self.windowing.identity])[:32]

    def open(self, key: str) -> Any:
        """Returns the cached windows, or None if the entry is missing or damaged."""
        for folder in self._folders:
            if arrays := map_arrays(folder / key, self.windowing.arrays):
                return self.windowing.wrap(arrays)
        return None

    def prepare(self, examples: Sequence[Example], data_digest: str, *, overwrite: bool = False) -> str:
        """Makes sure that the cache holds the windows of these examples, which have this digest. Returns their key."""
        key = self.key_for(data_digest)
        url = f"{self._shared_url.rstrip('/')}/windows/{key}.npz" if self._shared_url else None
        if not overwrite and (self.open(key) is not None or (url and self._fetch(url, key))):
            return key
        if not overwrite and (self._folders[0] / key).exists():
            log.warning("%s is damaged, so it is built again", self._folders[0] / key)
        log.info("Tokenizing %d questions", len(examples))
        windows = self.windowing.make(examples)
        arrays = {name: getattr(windows, name) for name in self.windowing.arrays}
        self._store(key, arrays, overwrite=overwrite)
        if url:
            share_arrays(url, arrays, "windows")
        return key

    def _store(self, key: str, arrays: dict[str, np.ndarray], *, overwrite: bool) -> None:
        if overwrite or self.open(key) is None:  # Another job may have built it meanwhile, and be opening it.
            write_arrays(self._folders[0] / key, arrays)

    def _fetch(self, url: str, key: str) -> bool:
        if arrays := fetch_arrays(url, self.windowing.arrays):
            self._store(key, arrays, overwrite=False)
        return bool(arrays)
