"""Bytes to text, whatever the compression and the encoding, within limits."""

import codecs
import gzip
import io
import logging
import re
import zlib

from squad_job.data.formats.records import Malformed

log = logging.getLogger(__name__)

MAX_BYTES = 2 << 30
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Malformed(
            f"it holds more than the limit of {MAX_BYTES >> 20} MiB, uncompressed. Split it into several files."
        )


def decompressed(content: bytes) -> bytes:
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


def decoded(content: bytes, name: str) -> str:
    marked = next((encoding for mark, encoding in _MARKS if content.startswith(mark)), None)
    encoding = marked or _unmarked_utf16(content[:4096]) or "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        text = _as_windows_1252(content) if encoding == "utf-8" else ""
        if not text:
            line = content.count(b"\n", 0, error.start) + 1
            raise Malformed(
                f"line {line} is not valid {encoding.removesuffix('-sig').upper()}. Save the file as UTF-8, or copy it "
                "again if it was cut short."
            ) from None
        log.warning("%s is not UTF-8, so it is read as Windows-1252", name)
    if text.count("\0", 0, 4096) > 8:
        raise Malformed("it is not text. Save the questions as JSON, JSON Lines, CSV, TSV, xlsx or Parquet.")
    return text


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 40 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _as_windows_1252(content: bytes) -> str:
    """Empty if that would garble the text: nearly any bytes decode as Windows-1252."""
    high_bytes = len(content) - len(content.translate(None, bytes(range(128, 256))))
    partly_utf8 = len(content.decode(errors="ignore").encode()) - (len(content) - high_bytes) > high_bytes / 3
    # Western text has an accent here and there. Other scripts' code pages give whole words of high bytes.
    another_script = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", content))) > high_bytes / 3
    try:
        return "" if partly_utf8 or another_script else content.decode("cp1252")
    except UnicodeDecodeError:
        return ""
