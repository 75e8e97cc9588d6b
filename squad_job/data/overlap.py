"""Finds the questions that a model is scored on, but has been trained on too."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from squad_job.data.examples import Example

HASH_LENGTH = 12
# Sets that put the same questions to many documents share a few answers by chance.
_CHANCE_SHARE = 0.01


def context_hashes(examples: Iterable[Example]) -> set[str]:
    """Hashes the contexts, so that a model's record can recognise its training data without holding it."""
    return set(map(context_hash, {example.context for example in examples}))


def packed(hashes: Set[str]) -> str:
    return "".join(sorted(hashes))


def unpacked(text: str) -> set[str]:
    return {text[first : first + HASH_LENGTH] for first in range(0, len(text), HASH_LENGTH)}


def trained_contexts(record: Mapping[str, Any]) -> set[str]:
    """Returns the hashes of all the contexts and answers that a model was trained on, from the record of its run."""
    return unpacked(record.get("trained_contexts", ""))


@dataclass(frozen=True)
class Overlap:
    """Holds the ids of the scored questions that a model was trained on."""

    by_context: frozenset[str]
    by_answer: frozenset[str]  # The training data has the same question and answer, under another context.
    total: int

    @classmethod
    def of(cls, scored: Sequence[Example], trained_on: Set[str]) -> "Overlap":
        seen = {text for text in {example.context for example in scored} if context_hash(text) in trained_on}
        others = [example for example in scored if example.context not in seen] if trained_on else []
        repeated = [example.id for example in others if not trained_on.isdisjoint(_answer_hashes(example))]
        by_answer = frozenset(repeated if len(repeated) > _CHANCE_SHARE * len(scored) else ())
        return cls(frozenset(example.id for example in scored if example.context in seen), by_answer, len(scored))

    def with_folds(self, seen_by_folds: Set[str]) -> "Overlap":
        """Adds the questions that a fold was trained on. Folds share no context, so those repeat an answer."""
        return replace(self, by_answer=frozenset(self.by_answer | seen_by_folds) - self.by_context)

    @property
    def seen(self) -> frozenset[str]:
        return self.by_context | self.by_answer

    @property
    def warning(self) -> str | None:
        kinds = {
            "have a context that is also in the training data": self.by_context,
            "are also in the training data, with the same answer": self.by_answer,
        }
        found = ", and ".join(f"{len(ids)} of {self.total} {what}" for what, ids in kinds.items() if ids)
        advice = "Score on other documents" if len(self.seen) == self.total else "Use unseen_exact and unseen_f1"
        return f"{found}, so the scores are too high. {advice}." if found else None


def training_hashes(train: Sequence[Example]) -> set[str]:
    """Hashes the training contexts, and each question with the answers that it has in all its contexts.

    A question put to many documents, such as "What is the governing law?", leaks no answer if its answers differ.
    """
    answers: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for example in filter(lambda example: example.labelled and not example.is_copy, train):
        answers[normalized(example.question)][example.context].update(_answer_hashes(example))
    hashes = context_hashes(train)
    for question, by_context in answers.items():
        # Nor does one that is unanswerable in all of several documents.
        unanswered = {context_hash(f"{question}\0")} if len(by_context) > 1 else set()
        hashes |= set.intersection(*by_context.values()) - unanswered
    return hashes


def normalized(text: str) -> str:
    """Drops the differences of case and spacing."""
    return " ".join(text.casefold().split())


def context_hash(context: str) -> str:
    return hashlib.sha256(normalized(context).encode(errors="surrogatepass")).hexdigest()[:HASH_LENGTH]


def _answer_hashes(example: Example) -> list[str]:
    texts = {answer.text.strip() for answer in example.answers} or {""}
    return [context_hash(f"{example.question.strip()}\0{text}") for text in texts]
