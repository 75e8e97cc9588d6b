"""Caches arrays on S3. An entry is one zip object, so it is never seen half uploaded, and it has checksums."""

import io
import logging
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from squad_job.data import s3
from squad_job.errors import InputError

log = logging.getLogger(__name__)


def fetch_arrays(url: str, names: Iterable[str]) -> dict[str, np.ndarray] | None:
    try:
        with np.load(io.BytesIO(s3.read_object(url, lambda size: None)), allow_pickle=False) as archive:
            return {name: archive[name] for name in names}
    except s3.NoSuchObject:
        return None
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        log.warning("%s is damaged, so it is built again", url)
        return None


def share_arrays(url: str, arrays: Mapping[str, np.ndarray], what: str) -> bool:
    """Uploads the arrays, and returns whether that worked. A user who may only read the bucket can still train."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(path := Path(folder) / "entry.npz", **arrays)  # type: ignore[arg-type]
            s3.write_object(url, path)
    except (InputError, OSError) as error:
        log.warning("The %s are cached on this host only. %s", what, error)
        return False
    return True
