"""Defines a file format, and picks one by a file's content, never by its name."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from squad_job.data.rows.records import Columns, Malformed, Parsed
from squad_job.runtime.plugins import plugin_names
from squad_job.runtime.text import decoded

MAX_BYTES = 2 << 30


@dataclass(frozen=True)
class Format:
    """A binary format gives `first_bytes`, and parses bytes. A text format gives `matches_text`, and parses text."""

    parse: Callable[[Any, Columns, bool], Parsed]  # The last argument says whether the answers are wanted.
    first_bytes: tuple[bytes, ...] = ()
    matches_text: Callable[[str], bool] | None = None


def parse_content(content: bytes, name: str, columns: Columns, with_answers: bool, encoding: str | None) -> Parsed:
    modules = {each: importlib.import_module(f"{__package__}.{each}") for each in plugin_names("data/formats")}
    formats = [module.FORMAT for module in modules.values()]
    for each in formats:
        if content.startswith(each.first_bytes):
            return each.parse(content, columns, with_answers)
    text = decoded(content, name, encoding)
    del content  # A large file's bytes need not stay in memory beside its text.
    matching = (each for each in formats if each.matches_text and each.matches_text(text))
    return next(matching, modules["delimited"].FORMAT).parse(text, columns, with_answers)  # Nothing marks a CSV file.


def require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Malformed(
            f"it holds more than the limit of {MAX_BYTES >> 20} MiB, uncompressed. Split it into several files."
        )
