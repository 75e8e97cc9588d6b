"""Ranks texts by how well their words match a question, by BM25."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TERM = regex.compile(rf"([{_UNSPACED}]+)|[\w--{_UNSPACED}]+", regex.V1)
_FIRST_RANKED = 16


class Bm25Index:
    def __init__(self, texts: Sequence[str]) -> None:
        self._index = _import_bm25s().BM25()
        self._index.index([terms_of(text) or [""] for text in texts], show_progress=False)

    def ranked(self, question: str) -> Iterator[int]:
        """Yields the texts' indices, the best match first, and equal ones in their order. It sorts only as needed."""
        scores = self._index.get_scores(terms_of(question) or [" "])
        done, wanted = 0, _FIRST_RANKED
        while done < len(scores):
            floor = np.partition(scores, -min(wanted, len(scores)))[-min(wanted, len(scores))]
            best = np.flatnonzero(scores >= floor)
            yield from best[np.argsort(-scores[best], kind="stable")][done:].tolist()
            done, wanted = len(best), 8 * len(best)


def terms_of(text: str) -> list[str]:
    """Lists a text's words in lower case. A script with no spaces between words gives overlapping pairs of letters."""
    terms = []
    for found in _TERM.finditer(text.casefold()):
        run = found[0]
        terms += [run[n : n + 2] for n in range(max(len(run) - 1, 1))] if found[1] else [run]
    return terms


def _import_bm25s() -> Any:
    """Imports the library without JAX. It would start that if it were installed, which takes most of a GPU's memory."""
    loaded = sys.modules.get("jax.lax")
    sys.modules["jax.lax"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bm25s")
    finally:
        del sys.modules["jax.lax"]
        if loaded:
            sys.modules["jax.lax"] = loaded
