"""Decompresses a file's bytes, and limits their size."""

import gzip
import io
import zlib
from collections.abc import Callable

from squad_job.data.rows.records import Malformed

MAX_BYTES = 2 << 30


def require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Malformed(
            f"it holds more than the limit of {MAX_BYTES >> 20} MiB, uncompressed. Split it into several files."
        )


def decompressed(content: bytes, require_size: Callable[[int], None]) -> bytes:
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
