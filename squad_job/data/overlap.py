"""Finds the questions that a model is scored on, but has been trained on too."""

import hashlib
from collections.abc import Iterable, Sequence, Set

from squad_job.data.examples import Example

_MARK_LENGTH = 12
# Sets that put the same questions to many documents share a few answers by chance.
_CHANCE_SHARE = 0.01


def context_marks(examples: Iterable[Example]) -> set[str]:
    """Short hashes, by which a model's record knows its training contexts without holding them."""
    return set(map(context_mark, {example.context for example in examples}))


def packed(marks: Set[str]) -> str:
    return "".join(sorted(marks))


def unpacked(text: str) -> set[str]:
    return {text[first : first + _MARK_LENGTH] for first in range(0, len(text), _MARK_LENGTH)}


def overlap_warning(scored: Sequence[Example], trained_marks: Set[str], train: Sequence[Example] = ()) -> str | None:
    """A question under another context counts only if its answer is the same too."""
    seen = {text for text in {example.context for example in scored} if context_mark(text) in trained_marks}
    others = [example for example in scored if example.context not in seen]
    asked = {_plain(example.question) for example in others}
    taught = {pair for example in train if _plain(example.question) in asked for pair in _pairs(example)}
    repeated = sum(not taught.isdisjoint(_pairs(example)) for example in others)
    counts = {
        "have a context that is also in the training data": len(scored) - len(others),
        "are also in the training data, with the same answer": repeated
        if repeated > _CHANCE_SHARE * len(scored)
        else 0,
    }
    if not any(counts.values()):
        return None
    found = ", and ".join(f"{count} of {len(scored)} {what}" for what, count in counts.items() if count)
    return f"{found}, so the scores are too high. Score on other documents."


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def context_mark(context: str) -> str:
    return hashlib.sha256(_plain(context).encode(errors="surrogatepass")).hexdigest()[:_MARK_LENGTH]


def _pairs(example: Example) -> list[tuple[str, str]]:
    return [(_plain(example.question), _plain(answer.text)) for answer in example.answers]
