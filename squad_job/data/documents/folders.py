"""Reads the files and folders that a user names as documents, and keeps a list of what is left out."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from squad_job.data.documents.document import Document
from squad_job.data.documents.reading import DocumentReader
from squad_job.errors import InputError

log = logging.getLogger(__name__)

_PAGES_NAMED = 10


class Documents(NamedTuple):
    found: list[Document]
    left_out: dict[str, str]  # the cause, by the name of each file or folder that was not read, or not read whole


def read_documents(
    names: Sequence[str], reader: DocumentReader, is_the_jobs_own: Callable[[Path], bool] = lambda path: False
) -> Documents:
    """Reads the files, and closes the reader. A file in a folder may be left out, but a named one must be read."""
    by_real_path: dict[str, Document] = {}
    left_out: dict[str, str] = {}

    def leave_out(name: object, cause: object) -> None:
        left_out[str(name)] = str(cause).removeprefix(f"{name}: ")
        log.warning("Left out: %s", cause)

    def read(name: str) -> None:
        if (real := os.path.realpath(name)) not in by_real_path:
            document = by_real_path[real] = reader.read(name)
            if warning := scanned_pages_warning(document):
                leave_out(name, warning)

    with closing(reader):
        for name in names:
            if not (folder := Path(name).expanduser()).is_dir():
                read(name)
                continue
            for path in _files_under(folder, is_the_jobs_own, leave_out):
                try:
                    if not path.is_file():  # Opening a pipe would wait for ever.
                        raise InputError(f"{path}: it is not a plain file.")
                    read(str(path))
                except (InputError, OSError) as error:
                    leave_out(path, error)
    if not by_real_path:
        cause = "".join(f" One is {name}: {cause}" for name, cause in list(left_out.items())[:1])
        raise InputError(
            f"No document could be read in {', '.join(names)}. Give PDF, DOCX, HTML, Markdown or text files.{cause}"
        )
    return Documents(list(by_real_path.values()), left_out)


def scanned_pages_warning(document: Document) -> str | None:
    if not (pages := document.scanned_pages):
        return None
    listed = ", ".join(map(str, pages[:_PAGES_NAMED])) + " and more" * (len(pages) > _PAGES_NAMED)
    return f"{document.name}: these pages are scanned, and only the others are read: {listed}. Run it through OCR."


def _files_under(
    folder: Path, is_the_jobs_own: Callable[[Path], bool], leave_out: Callable[[object, object], None]
) -> Iterator[Path]:
    """Yields the files at any depth, but for hidden ones such as .git. Linked folders come last, each only once."""
    tops, seen = [folder], set()
    for top in tops:
        for parent, folders, files in os.walk(top, onerror=lambda error: leave_out(error.filename, error)):
            if (real := Path(parent).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            yield from _wanted(parent, files, is_the_jobs_own)
            inner = _wanted(parent, folders, is_the_jobs_own)
            folders[:] = [path.name for path in inner]
            for link in filter(Path.is_symlink, inner):
                if link.resolve() in (*folder.resolve().parents, *real.parents) and link.resolve() not in seen:
                    leave_out(link, f"{link} is a link to a folder that contains it.")
                else:
                    tops.append(link)


def _wanted(parent: str, names: list[str], is_the_jobs_own: Callable[[Path], bool]) -> list[Path]:
    wanted = []
    for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
        if os.access(path, os.R_OK) and is_the_jobs_own(path):
            log.info("%s is not taken as a document, as it is one of the job's own inputs or outputs", path)
        else:
            wanted.append(path)
    return wanted
