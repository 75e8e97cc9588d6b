"""Reads the bytes of a user's file, and holds the limits on a user's texts."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.data import s3
from squad_job.data.formats.base import require_size
from squad_job.data.rows.records import Malformed
from squad_job.errors import InputError

MOST_CHARACTERS = {"context": 5_000_000, "question": 100_000, "id": 1000}


@contextmanager
def errors_with_name(name: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise InputError(f"{name}: {error}") from None


def read_bytes(name: str, require_size: Callable[[int], None] = require_size) -> bytes:
    """Reads a path or an s3:// URL, and decompresses gzip. `require_size` sees each size before it takes memory."""
    if s3.is_url(name):
        content = s3.read_object(name, require_size)
    else:
        try:
            path = Path(name).expanduser()
            require_size(path.stat().st_size)
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        # Measured first and kept second, so that a file past the limit takes no memory.
        with gzip.open(io.BytesIO(content)) as file:
            while file.read(1 << 22):
                require_size(file.tell())
            file.seek(0)
            return file.read()
    except (EOFError, OSError, zlib.error) as error:
        raise Malformed(f"its gzip data is damaged ({error}). If it was cut short, copy it again.") from None


def checked_text(value: Any, part: str, name: str) -> str:
    """Returns a caller's question or context, which is the `part`. An error calls it by its `name`."""
    if not isinstance(value, str):
        raise InputError(f"{name} is {described(value)}, but it must be text.")
    if not value or value.isspace():
        raise InputError(f"{name} is empty. Fill it in.")
    if len(value) > MOST_CHARACTERS[part]:
        raise InputError(f"{name} has {len(value):,} characters, past the limit of {MOST_CHARACTERS[part]:,}.")
    return value


def described(value: Any) -> str:
    return "missing" if value is None else f"of the type {type(value).__name__}"
