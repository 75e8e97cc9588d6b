"""Reads one document: tells its format, has it converted to text, and keeps that text in a cache."""

import hashlib
import json
import re
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from squad_job.data.documents import converter
from squad_job.data.documents.document import Document
from squad_job.data.documents.pdf_lines import running_text
from squad_job.data.reading.content import MOST_CHARACTERS, errors_with_name, read_bytes
from squad_job.data.rows.records import Malformed
from squad_job.errors import InputError, JobError
from squad_job.runtime import watchdog
from squad_job.runtime.files import read_json, write_json
from squad_job.runtime.plugins import install_command
from squad_job.runtime.text import decoded

FORMAT_OF_SUFFIX = {".pdf": "PDF", ".docx": "DOCX", ".md": "Markdown", ".markdown": "Markdown", ".txt": "text"}
FORMAT_OF_SUFFIX |= dict.fromkeys((".html", ".htm", ".xhtml"), "HTML")
_BINARY_FORMATS = {"PDF": b"%PDF-", "DOCX": b"PK\x03\x04"}  # with their first bytes
_MOST_BINARY_BYTES = 256 << 20
# No encoding takes more than four bytes for a character, or for a byte-order mark.
_MOST_TEXT_BYTES = 4 * (MOST_CHARACTERS["context"] + 1)
_WEB_PAGE = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html[\s>])", re.IGNORECASE)
_CACHE_VERSION = 1


def read_document(
    path: str | PathLike[str], *, encoding: str | None = None, cache_dir: str | PathLike[str] | None = None
) -> Document:
    """Reads a PDF, DOCX, HTML, Markdown or plain text file. It runs no script, and fetches nothing that is linked.

    The result has `text` and `page_of(offset)`. With `cache_dir`, the text is kept there for the next call.
    """
    with closing(DocumentReader(encoding, cache_dir)) as reader:
        return reader.read(str(path))


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


class DocumentReader:
    """Reads documents one after another, with one converter's process for them all. `close` ends that process."""

    def __init__(self, encoding: str | None, cache_dir: str | PathLike[str] | None) -> None:
        self._encoding = encoding
        self._cache = Path(cache_dir, "documents").expanduser() if cache_dir else None
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, name: str) -> Document:
        watchdog.progress()
        with errors_with_name(name):
            document = self._read(name)
        if not document.text or document.text.isspace():
            raise InputError(f"{name} is empty, so it has no context.")
        if (size := len(document.text)) > MOST_CHARACTERS["context"]:
            raise InputError(f"{name} has {size:,} characters, past {MOST_CHARACTERS['context']:,}. Split it.")
        return document

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()

    def _read(self, name: str) -> Document:
        named = FORMAT_OF_SUFFIX.get(suffix_of(name))
        content = read_bytes(name, partial(_require_size, named))
        if content.startswith((b"\xd0\xcf\x11\xe0", b"{\\rtf")):
            raise Malformed("it is encrypted, or in an old format such as .doc or RTF. Save it as DOCX, unencrypted.")
        format_name = next((each for each, first in _BINARY_FORMATS.items() if content.startswith(first)), named)
        if content and format_name in _BINARY_FORMATS:
            return self._converted(name, format_name, content)
        # --encoding may have been meant for a file of questions, and would garble a document in UTF-8.
        is_utf8 = not content.isascii() and content.decode(errors="ignore").encode() == content
        text = decoded(content, name, None if is_utf8 else self._encoding, formats="PDF, DOCX or plain text")
        format_name = format_name or ("HTML" if _WEB_PAGE.match(text) else "text")
        if format_name == "text" or not text:
            return Document(name, text)  # exactly as it is, so that offsets count the file's own characters
        return self._converted(name, format_name, text.encode(errors="replace"))

    def _converted(self, name: str, format_name: str, content: bytes) -> Document:
        key = f"{hashlib.sha256(content).hexdigest()[:32]}-{format_name.lower()}-v{_CACHE_VERSION}.json"
        if self._cache:
            with suppress(InputError, KeyError, TypeError):  # It is missing or damaged.
                return _document_from(name, read_json(self._cache / key))
        found = self._convert(format_name, content)
        if "pages" in found:
            found["text"], found["page_starts"] = running_text(found.pop("pages"))
        if self._cache:
            with suppress(JobError):  # A read-only cache costs only time.
                write_json(self._cache / key, found)
        return _document_from(name, found)

    def _convert(self, format_name: str, content: bytes) -> dict[str, Any]:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = self._process = self._process or subprocess.Popen([sys.executable, converter.__file__], **pipes)
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.writelines([f"{format_name} {len(content)}\n".encode(), content])
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            self.close()
            raise Malformed(
                f"it cannot be read within {converter.MOST_MEMORY_BYTES >> 30} GiB of memory and "
                f"{converter.MOST_SECONDS} seconds. It is damaged, or unpacks to too much. Split it, or save it again."
            )
        if "missing" in (reply := json.loads(line)):
            needs = f"reading {format_name} needs the extra 'documents' ({reply['missing']})"
            raise Malformed(f"{needs}. Run: {install_command('documents')}")
        if "refused" in reply:
            raise Malformed(reply["refused"])
        return reply


def _document_from(name: str, found: dict[str, Any]) -> Document:
    return Document(name, found["text"], tuple(found.get("page_starts", ())), tuple(found.get("scanned_pages", ())))


def _require_size(format_name: str | None, size: int) -> None:
    if format_name in _BINARY_FORMATS and size > _MOST_BINARY_BYTES:
        raise Malformed(f"it is too large, past the limit of {_MOST_BINARY_BYTES >> 20} MiB. Split it.")
    if format_name not in _BINARY_FORMATS and size > _MOST_TEXT_BYTES:
        raise Malformed(f"it is too large, past the limit of {_MOST_TEXT_BYTES // 10**6} MB for text. Split it.")
