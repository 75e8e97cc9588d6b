"""Defines a document, and a passage of one."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Document:
    """Holds a file's text. An answer's `start` and `end` index it."""

    name: str
    text: str
    page_starts: tuple[int, ...] = ()  # the offset at which each page begins, in a format that has pages
    scanned_pages: tuple[int, ...] = ()  # those that are only a picture, so that `text` lacks their words

    def page_of(self, offset: int) -> int | None:
        """Returns the page, from 1, of the character at this offset, or None if the format has no pages."""
        return bisect_right(self.page_starts, offset) or None


@dataclass(frozen=True, slots=True)
class Passage:
    """Marks a stretch of a document for the model to read."""

    document: Document
    start: int
    end: int
    shortfall: float = 0  # how far its BM25 score for a question is below the best passage's

    @classmethod
    def whole(cls, document: Document) -> "Passage":
        return cls(document, 0, len(document.text))

    @property
    def text(self) -> str:
        return self.document.text[self.start : self.end]


def excerpt_around(text: str, start: int, end: int, margin: int) -> tuple[int, str]:
    """Returns the offset and the text of a span with up to `margin` characters on each side, cut between words."""
    first, last = max(start - margin, 0), end + margin
    if first:
        first = max(text.find(" ", first, start) + 1, first)
    if last < len(text) and (space := text.rfind(" ", end, last)) >= 0:
        last = space
    return first, text[first:last]
