"""Keeps tokenized windows on the disk, where every rank memory-maps them."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from squad_job.data.examples import Example, digest_of
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import Windows, WindowSettings, make_windows
from squad_job.files import fingerprint, whole_folder

log = logging.getLogger(__name__)

# Part of the key: raise it when the same inputs would give other windows.
FORMAT_VERSION = 1
_ARRAYS = ("tokens", "spans", "rows")


class WindowCache:
    def __init__(self, cache_dir: Path, encoder: TextEncoder, settings: WindowSettings) -> None:
        self._folder = cache_dir / "windows"
        self._encoder = encoder
        self._settings = settings

    def key_for(self, data_digest: str) -> str:
        return fingerprint([FORMAT_VERSION, data_digest, self._encoder.digest, vars(self._settings)])[:32]

    def open(self, key: str) -> Windows | None:
        """None if the entry is missing or damaged."""
        try:
            tokens, spans, rows = (np.load(self._folder / key / f"{name}.npy", mmap_mode="r") for name in _ARRAYS)
        except (OSError, ValueError, EOFError):
            return None
        # Slicing a plain view is several times faster than slicing a memmap.
        return Windows(np.asarray(tokens), np.asarray(spans), np.asarray(rows), self._encoder.frame)

    def prepare(self, examples: Sequence[Example], *, overwrite: bool = False) -> str:
        """Makes sure that the cache holds these examples' windows, and returns the digest of the examples."""
        data_digest = digest_of(examples)
        key = self.key_for(data_digest)
        if overwrite or self.open(key) is None:
            log.info("Tokenizing %d questions", len(examples))
            windows = make_windows(examples, self._encoder, self._settings)
            with whole_folder(self._folder / key) as folder:
                for name in _ARRAYS:
                    np.save(folder / f"{name}.npy", getattr(windows, name))
        return data_digest
