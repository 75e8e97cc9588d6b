"""Ranks texts by how well their words match a question, by BM25."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TERM = regex.compile(rf"([{_UNSPACED}]+)|[\w--{_UNSPACED}]+", regex.V1)
_IMPORTING = threading.Lock()
_FIRST_RANKED = 16
_STEM_LETTERS = 5
# They are rare in documents, so BM25 would take them for telling.
_QUESTION_WORDS = {"what", "which", "who", "whom", "whose", "when", "where", "why", "how", "do", "does", "did"}


def terms_of(text: str) -> list[str]:
    """Lists a text's words in lower case. A script with no spaces between words gives overlapping pairs of letters."""
    terms = []
    for found in _TERM.finditer(text.casefold()):
        run = found[0]
        terms += [run[n : n + 2] for n in range(max(len(run) - 1, 1))] if found[1] else [run]
    return list(map(sys.intern, terms))  # A large index then holds each word once.


def terms_and_stems(text: str) -> list[str]:
    """Adds each term's first letters, which stand in for its stem in any language, and drops English question words."""
    terms = [term for term in terms_of(text) if term not in _QUESTION_WORDS]
    return terms + [sys.intern(f"{term[:_STEM_LETTERS]}*") for term in terms]


class Bm25Index:
    def __init__(self, texts: Iterable[str], terms: Callable[[str], list[str]] = terms_of) -> None:
        self._index, self._terms = _import_bm25s().BM25(), terms
        self._index.index([terms(text) or [""] for text in texts], show_progress=False)

    def scores(self, question: str) -> np.ndarray:  # [texts]
        return self._index.get_scores(self._terms(question) or [" "])


def ranked(scores: np.ndarray) -> Iterator[int]:
    """Yields the indices of the scores, the highest first, and equal ones in their order. It sorts only as needed."""
    done, wanted = 0, _FIRST_RANKED
    while done < len(scores):
        floor = np.partition(scores, -min(wanted, len(scores)))[-min(wanted, len(scores))]
        best = np.flatnonzero(scores >= floor)
        yield from best[np.argsort(-scores[best], kind="stable")][done:].tolist()
        done, wanted = len(best), 8 * len(best)


def _import_bm25s() -> Any:
    """Imports the library without JAX. It would start that if it were installed, which takes most of a GPU's memory."""
    with _IMPORTING:
        loaded = sys.modules.get("jax.lax")
        sys.modules["jax.lax"] = None  # type: ignore[assignment]
        try:
            return importlib.import_module("bm25s")
        finally:
            del sys.modules["jax.lax"]
            if loaded:
                sys.modules["jax.lax"] = loaded
