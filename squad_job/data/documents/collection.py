"""Cuts documents into passages, and finds those that match a question."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np

from squad_job.config.groups import DEFAULT_RETRIEVED, READ_WHOLE_CHARACTERS
from squad_job.data.bm25 import Bm25Index, ranked, terms_and_stems
from squad_job.data.documents.document import Document, Passage
from squad_job.data.documents.folders import Documents, read_documents
from squad_job.data.documents.reading import DocumentReader
from squad_job.data.reading.content import checked_text
from squad_job.errors import InputError

AnyPath = str | PathLike[str]
# A passage's size in UTF-8 bytes, which follows its number of tokens in any script better than characters do.
_LONGEST_BYTES = 1200
# Where a passage may end, the best first: after a paragraph, a sentence, a line or a word.
_PARAGRAPH_END = re.compile(r"\n[ \t\r]*\n\s*")
_SENTENCE_END = re.compile(r"[.!?;।؟][\"'”’)]*\s+|[。！？]")
_BREAKS = (_PARAGRAPH_END, _SENTENCE_END, re.compile(r"\n\s*"), re.compile(r"\s+"))


class Collection:
    """Indexes documents, so that a question about all of them is answered from a few passages.

    `documents` is a folder, a list of files and folders, or a mapping of names to texts. With `cache_dir`, the files'
    text is kept there for the next time. `left_out` names the files in a folder that could not be read, with the cause.
    """

    def __init__(
        self,
        documents: AnyPath | Iterable[AnyPath] | Mapping[str, str] | Documents,
        *,
        encoding: str | None = None,
        cache_dir: AnyPath | None = None,
    ) -> None:
        found, self.left_out = _read(documents, DocumentReader(encoding, cache_dir))
        self.documents = {document.name: document for document in found}
        self._whole = [Passage.whole(document) for document in found]
        self._is_small = sum(len(document.text) for document in found) <= READ_WHOLE_CHARACTERS
        if not self._is_small:
            _ = self._index  # now, so that the first question is as quick as the rest

    @cached_property
    def passages(self) -> list[Passage]:
        return [passage for document in self.documents.values() for passage in passages_of(document)]

    @cached_property
    def _index(self) -> "_PassageIndex":
        return _PassageIndex(self._whole, self.passages)

    def to_retrieve(self, count: int | None) -> int:
        """Fills in the default number of passages to read, which is 0, for all, in a small collection."""
        return count if count is not None else 0 if self._is_small else DEFAULT_RETRIEVED

    def retrieve(self, question: str, count: int | None = None) -> Sequence[Passage]:
        """Returns the `count` passages that match best, with those that overlap joined. 0 gives the whole documents."""
        if not (count := self.to_retrieve(count)):
            return self._whole
        scores = self._index.scores(question)
        best = list(islice(ranked(scores), min(count, len(scores))))
        joined: list[Passage] = []
        for number in sorted(best):
            passage = replace(self.passages[number], shortfall=float(scores[best[0]] - scores[number]))
            if joined and (last := joined[-1]).document is passage.document and passage.start < last.end:
                joined[-1] = replace(last, end=passage.end, shortfall=min(last.shortfall, passage.shortfall))
            else:
                joined.append(passage)
        return sorted(joined, key=lambda passage: passage.shortfall)


class _PassageIndex:
    """Scores a passage by its own text plus its whole document's.

    "What law governs the Acme lease?" needs both, as the clause that answers it seldom names Acme.
    """

    def __init__(self, documents: Sequence[Passage], passages: Sequence[Passage]) -> None:
        titled = (f"{Path(str(each.document.name)).stem.replace('_', ' ')}\n{each.text}" for each in documents)
        self._of_documents = Bm25Index(titled, terms_and_stems)
        self._of_passages = Bm25Index((each.text for each in passages), terms_and_stems)
        numbers = {each.document.name: number for number, each in enumerate(documents)}
        self._document_numbers = np.array([numbers[each.document.name] for each in passages])

    def scores(self, question: str) -> np.ndarray:  # [passages]
        return self._of_passages.scores(question) + self._of_documents.scores(question)[self._document_numbers]


def _read(documents: object, reader: DocumentReader) -> Documents:
    if isinstance(documents, Documents):
        return documents
    if isinstance(documents, Mapping) and documents:
        texts = {name: checked_text(text, "context", f"documents[{name!r}]") for name, text in documents.items()}
        return Documents([Document(name, text) for name, text in texts.items()], {})
    is_one = isinstance(documents, str | PathLike) or not isinstance(documents, Iterable)
    paths = [documents] if is_one else list(documents)  # type: ignore[call-overload]
    if not (paths and all(path and isinstance(path, str | PathLike) for path in paths)):
        raise InputError("documents must be a folder, a list of paths, or a dict of texts by name, with one at least.")
    return read_documents(list(map(str, paths)), reader)


def passages_of(document: Document) -> Iterator[Passage]:
    """Cuts a document into passages. Within a paragraph they overlap, so that an answer at a cut is whole in one."""
    text, start = document.text, 0
    while start < len(text):
        room = len(
            text[start : start + _LONGEST_BYTES].encode(errors="replace")[:_LONGEST_BYTES].decode(errors="ignore")
        )
        end = following = start + room
        if end < len(text):
            kind, ends = _best_breaks(text, start + room // 3, end, _BREAKS)
            end = following = ends[-1] if ends else end
            if kind is not _PARAGRAPH_END:
                _, starts = _best_breaks(text, end - room // 6, end - 1, _BREAKS[1:])
                following = next((at for at in starts if at < end - 1), end - room // 6)
        if not text[start:end].isspace():
            yield Passage(document, start, end)
        start = following


def _best_breaks(
    text: str, first: int, last: int, kinds: Sequence[re.Pattern[str]]
) -> tuple[re.Pattern[str] | None, list[int]]:
    """Returns the first kind of break that occurs between two offsets, and the offsets just after its occurrences."""
    for kind in kinds:
        if ends := [found.end() for found in kind.finditer(text, first, last)]:
            return kind, ends
    return None, []
