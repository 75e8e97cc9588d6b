"""Reads the documents that one question is put to: plain text files, and folders of them."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from squad_job.data.reading.reader import MOST_CHARACTERS, read_context
from squad_job.errors import InputError

log = logging.getLogger(__name__)

# Some of these hold nothing but ASCII, or would pass for the text that --encoding names.
_NOT_PLAIN_TEXT = ("%PDF-", "{\\rtf", "PK\x03\x04")


def read_documents(names: Sequence[str], encoding: str | None) -> dict[str, str]:
    """By their paths. A file in a folder is skipped if it cannot be read, but one that is named must be."""
    documents: dict[str, str] = {}
    for name in names:
        if not (folder := Path(name).expanduser()).is_dir():
            documents[name] = _read(name, encoding)
            continue
        for path in _files_under(folder):
            try:
                if not path.is_file():  # Opening a pipe would wait for ever.
                    raise InputError(f"{path} is not a plain file.")
                documents[str(path)] = _read(str(path), encoding)
            except (InputError, OSError) as error:
                log.warning("A file is skipped: %s", error)
    if not documents:
        raise InputError(f"No text file could be read in {', '.join(names)}. Give --context_file plain text.")
    once = {os.path.realpath(name): name for name in reversed(documents)}
    return {name: documents[name] for name in reversed(once.values())}


def read_questions(name: str, encoding: str | None) -> list[str]:
    """One on each line. A repeated one counts once."""
    text = read_context(name, encoding)
    questions = list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
    if not questions or text.startswith((*_NOT_PLAIN_TEXT, "{", "[")):
        raise InputError(f"{name} must be plain text, with one question on each line. For other files, use --input.")
    return questions


def _files_under(folder: Path) -> Iterator[Path]:
    """At any depth, but for hidden ones such as .git."""
    for parent, folders, files in os.walk(folder, onerror=lambda error: log.warning("A folder is skipped: %s", error)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _read(name: str, encoding: str | None) -> str:
    text = read_context(name, encoding)
    if text.startswith(_NOT_PLAIN_TEXT):
        raise InputError(f"{name} is not plain text. Save its text as a .txt file.")
    if not text or text.isspace():
        raise InputError(f"{name} is empty, so it has no context.")
    if len(text) > MOST_CHARACTERS["context"]:
        raise InputError(f"{name} has {len(text):,} characters, past {MOST_CHARACTERS['context']:,}. Split it.")
    return text
