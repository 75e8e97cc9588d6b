"""Reads the documents that a file of questions names in its `document` column, in the place of contexts."""

import logging
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from squad_job.data import s3
from squad_job.data.documents.document import Document
from squad_job.data.documents.folders import scanned_pages_warning
from squad_job.data.documents.reading import FORMAT_OF_SUFFIX, DocumentReader, suffix_of
from squad_job.data.rows.records import Malformed, Record
from squad_job.errors import InputError

log = logging.getLogger(__name__)

_LONGEST_PATH = 1000
_FAULTS_SHOWN = 5
_LIKE_A_PATH = re.compile(r"[!-~]+([/\\][!-~]+|\.[a-z]{2,4})")  # No context is one such word.


def with_documents(records: Sequence[Record], folder: str, reader: DocumentReader) -> Sequence[Record]:
    """Gives each record its document's text, if most of the column's values are paths. They may be the texts too."""
    values = {record.context: record.where for record in reversed(records) if record.context.strip()}
    if 2 * sum(_is_a_path(value, folder) for value in values) <= len(values):
        return records
    documents: dict[str, Document] = {}
    faults = []
    with closing(reader):
        for value, where in reversed(values.items()):
            try:
                documents[value] = replace(reader.read(_location_of(value, folder)), name=value.strip())
            except InputError as error:
                faults.append(f"\n  {where}: {str(error)[:_LONGEST_PATH]}")
    if faults:
        raise Malformed(
            f"{len(faults)} of its {len(values)} documents cannot be read. Their paths are relative to the file's own "
            f"folder. Correct or delete their rows:{''.join(faults[:_FAULTS_SHOWN])}"
        )
    for warning in filter(None, map(scanned_pages_warning, documents.values())):
        log.warning("%s", warning)
    return [_about(record, documents[record.context]) if record.context in documents else record for record in records]


def _about(record: Record, document: Document) -> Record:
    return replace(record, context=document.text, document=document, group=record.group or document.name)


def _is_a_path(value: str, folder: str) -> bool:
    value = value.strip()
    if len(value) > _LONGEST_PATH or "\n" in value or "\0" in value:
        return False
    is_named_like_one = suffix_of(value) in FORMAT_OF_SUFFIX or bool(_LIKE_A_PATH.fullmatch(value))
    return is_named_like_one or os.path.isfile(_location_of(value, folder))  # noqa: PTH113


def _location_of(value: str, folder: str) -> str:
    """Returns the path or s3:// URL that a cell names. One that was typed on Windows has backslashes."""
    if s3.is_url(value := value.strip().replace("\0", "")):
        return value
    if s3.is_url(folder):
        return "s3://" + posixpath.normpath(folder.removeprefix("s3://") + "/" + value.replace("\\", "/"))
    as_typed = Path(folder, os.path.expanduser(value))  # noqa: PTH111
    return str(as_typed) if os.path.exists(as_typed) else str(as_typed).replace("\\", "/")  # noqa: PTH110
