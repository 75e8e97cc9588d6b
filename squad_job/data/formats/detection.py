"""Tells a file's format by its content, and hands it to that format's parser."""

from collections.abc import Callable
from dataclasses import replace

from squad_job.data.formats import json_files, tables
from squad_job.data.formats.records import Columns, Malformed, Parsed
from squad_job.text import decoded


def _refuse_xls(content: bytes, columns: Columns, with_answers: bool) -> Parsed:
    raise Malformed("it is an old .xls workbook, or one with a password. Save it as xlsx or CSV.")


BY_FIRST_BYTES: dict[bytes, Callable[[bytes, Columns, bool], Parsed]] = {
    b"PAR1": tables.parse_parquet,
    b"PK\x03\x04": tables.parse_xlsx,
    b"\xd0\xcf\x11\xe0": _refuse_xls,
}


def parse_content(content: bytes, name: str, columns: Columns, with_answers: bool, encoding: str | None) -> Parsed:
    for first_bytes, parse in BY_FIRST_BYTES.items():
        if content.startswith(first_bytes):
            return parse(content, columns, with_answers)
    text, guess = decoded(content, name, encoding)
    del content  # A large file's bytes need not stay in memory beside its text.
    parse_text = json_files.parse_json if json_files.looks_like_json(text) else tables.parse_delimited
    parsed = parse_text(text, columns, with_answers)
    if guess in (None, "cp1252"):
        return parsed
    return replace(parsed, changes_since_1_0=(*parsed.changes_since_1_0, f"it is now read as {guess}"))
