"""Reads the documents that one question is put to: plain text files, and folders of them."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from squad_job.data.reading.reader import MOST_CHARACTERS, errors_with_name, read_bytes
from squad_job.data.rows.records import Malformed
from squad_job.errors import InputError
from squad_job.runtime.text import decoded

log = logging.getLogger(__name__)

# Some of these hold nothing but ASCII, or would pass for the text that --encoding names.
_NOT_PLAIN_TEXT = ("%PDF-", "{\\rtf", "PK\x03\x04")


def read_documents(names: Sequence[str], encoding: str | None, is_left_out: Callable[[Path], bool]) -> dict[str, str]:
    """Gives the texts by their paths. A file in a folder may be skipped or left out, but a named one must be read."""
    documents: dict[str, str] = {}
    for name in names:
        if not (folder := Path(name).expanduser()).is_dir():
            documents[name] = _read(name, encoding)
            continue
        for path in _files_under(folder, is_left_out):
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
    """Reads one question from each line. A repeated one counts once."""
    text = _text_of(name, encoding)
    questions = list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
    if not questions or text.startswith((*_NOT_PLAIN_TEXT, "{", "[")):
        raise InputError(f"{name} must be plain text, with one question on each line. For other files, use --input.")
    return questions


def _files_under(folder: Path, is_left_out: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields the files at any depth, but for hidden ones such as .git. Linked folders come last, each only once."""
    tops, seen = [folder], set()
    for top in tops:
        for parent, folders, files in os.walk(top, onerror=lambda error: log.warning("A folder is skipped: %s", error)):
            if (real := Path(parent).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            yield from _wanted(parent, files, is_left_out)
            inner = _wanted(parent, folders, is_left_out)
            folders[:] = [path.name for path in inner]
            for link in filter(Path.is_symlink, inner):
                if link.resolve() in (*folder.resolve().parents, *real.parents) and link.resolve() not in seen:
                    log.warning("A folder is skipped: %s is a link to a folder that contains it.", link)
                else:
                    tops.append(link)


def _wanted(parent: str, names: list[str], is_left_out: Callable[[Path], bool]) -> list[Path]:
    wanted = []
    for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
        if os.access(path, os.R_OK) and is_left_out(path):
            log.info("%s is left out, as it is one of the job's own inputs or outputs", path)
        else:
            wanted.append(path)
    return wanted


def _read(name: str, encoding: str | None) -> str:
    text = _text_of(name, encoding)
    if text.startswith(_NOT_PLAIN_TEXT):
        raise InputError(f"{name} is not plain text. Save its text as a .txt file.")
    if not text or text.isspace():
        raise InputError(f"{name} is empty, so it has no context.")
    if len(text) > MOST_CHARACTERS["context"]:
        raise InputError(f"{name} has {len(text):,} characters, past {MOST_CHARACTERS['context']:,}. Split it.")
    return text


def _text_of(name: str, encoding: str | None) -> str:
    """Reads a plain file's text exactly as it is, since an answer's offsets count its characters."""
    with errors_with_name(name):
        return decoded(read_bytes(name, _require_a_contexts_size), name, encoding)


def _require_a_contexts_size(size: int) -> None:
    most = MOST_CHARACTERS["context"]
    if size > 4 * (most + 1):  # No encoding takes more than four bytes for a character, or for a byte-order mark.
        raise Malformed(f"it is too large to be a text of at most {most:,} characters. If it is text, split it.")
