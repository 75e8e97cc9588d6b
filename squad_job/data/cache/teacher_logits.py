"""Caches one teacher's logits for a training set's windows, and memory-maps them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from squad_job.data.cache.checksums import map_arrays, write_arrays
from squad_job.data.cache.shared import fetch_arrays, share_arrays
from squad_job.errors import JobError
from squad_job.runtime.files import fingerprint, list_folder

FORMAT_VERSION = 2  # Part of the key.
_ARRAYS = ("windows", "logits")
_WINDOWS_A_BLOCK = 4096


class TeacherCache:
    """Stores logits in parts: folders of window indices and their logits end to end. It writes to the first cache."""

    def __init__(self, cache_dirs: Sequence[Path], identity: Any, lengths: np.ndarray, shared_url: str | None) -> None:
        key = fingerprint([FORMAT_VERSION, identity])[:32]
        self._url = shared_url and f"{shared_url.rstrip('/')}/teachers/{key}"
        self._folders = [cache_dir / "teachers" / key for cache_dir in cache_dirs]
        self._lengths = lengths
        self._parts: list[np.ndarray] = []  # each [tokens, 2]
        self._places = np.full((len(lengths), 2), -1, np.int64)  # each window's part, and first token in that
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
            if arrays := fetch_arrays(f"{self._url}/{block}.npz", _ARRAYS):
                self._store(arrays)

    def share(self, added: np.ndarray) -> None:
        for block in np.unique(added // _WINDOWS_A_BLOCK) if self._url else ():
            indices = np.arange(block * _WINDOWS_A_BLOCK, min((block + 1) * _WINDOWS_A_BLOCK, len(self._lengths)))
            known = indices[~self.lacks(indices)]
            if not share_arrays(
                f"{self._url}/{block}.npz", _packed(known, [self[n] for n in known]), "teacher's logits"
            ):
                return

    def _store(self, arrays: dict[str, np.ndarray]) -> None:
        part = self._folders[0] / fingerprint(arrays["windows"].tolist())[:16]
        if not self._open(part):  # Otherwise a rank that shares this disk has just written it.
            write_arrays(part, arrays)
            if not self._open(part):
                raise JobError(f"The teacher's logits vanished from {part}. Choose another --cache_dir.")

    def _open(self, part: Path) -> bool:
        """Loads a part, and returns whether it could. One that is damaged or still being written counts as missing."""
        if part.name.startswith(".") or not (arrays := map_arrays(part, _ARRAYS)):
            return False
        indices, lengths = arrays["windows"], self._lengths[arrays["windows"]]
        self._places[indices, 0], self._places[indices, 1] = len(self._parts), np.cumsum(lengths) - lengths
        self._parts.append(arrays["logits"])
        return True


def _packed(indices: np.ndarray, logits: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {"windows": indices, "logits": np.concatenate([each.T for each in logits])}
