"""Decodes a user's file, in the encoding that is given or else detected."""

import codecs
import logging
import re

import chardet

from squad_job.errors import InputError

log = logging.getLogger(__name__)


def decoded(content: bytes, name: str, encoding: str | None = None, *, formats: str = "CSV or JSON") -> str:
    """Returns the file's text. If it is binary, the error says to save it as one of the `formats`."""
    detected = chardet.detect(
        content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) + 1, compat_names=False
    )["encoding"]
    if not (chosen := encoding or detected):
        raise InputError(f"{name}: it is not text, nor in a format that we read. Save it as {formats}, in UTF-8.")
    is_unicode = str(detected).startswith("utf")
    is_guess = not (encoding or is_unicode or detected == "ascii")
    try:
        # chardet can take UTF-8 with a stray byte for a code page, which would garble the rest. Name the line instead.
        text = content.decode("utf-8" if is_guess and _is_mostly_utf8(content) else chosen)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{name}: line {line} is not valid {getattr(error, 'encoding', '').replace('charmap', '') or chosen}. Save "
            "the file as UTF-8, give its --encoding, or copy it again if it was cut short."
        ) from None
    if is_guess:
        log.warning("%s is read as %s, as in %r. If that is wrong, give its --encoding", name, chosen, _excerpt(text))
    elif encoding and is_unicode and not codecs.lookup(encoding).name.startswith("utf"):
        log.warning("%s looks like %s, but --encoding reads it as %s: %r", name, detected, encoding, _excerpt(text))
    return text.removeprefix("\ufeff")


def _is_mostly_utf8(content: bytes) -> bool:
    ascii_bytes, utf8_bytes = (len(content.decode(codec, "ignore").encode()) for codec in ("ascii", "utf-8"))
    return utf8_bytes - ascii_bytes > len(content) - utf8_bytes  # More of the non-ASCII bytes are valid than not.


def _excerpt(text: str) -> str:
    at = found.start() if (found := re.search(r"[^\0-\x7f]", text)) else 0
    return text[max(at - 15, 0) : at + 25]
