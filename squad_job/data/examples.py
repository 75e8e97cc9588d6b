"""Defines an example: a question with its context and its true answers."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from squad_job.data.documents.document import Document, Passage

LABELLED_BY, BY_MODEL = "labelled_by", "model"  # the column and the value that mark a label as a model's
GROUP = "document"  # the column that groups rows by default


@dataclass(frozen=True, slots=True)
class Span:
    """Holds a gold answer. `start` is its character offset in the context, or None if the context lacks it."""

    text: str
    start: int | None


@dataclass(frozen=True, slots=True)
class Example:
    """Holds one question. With no answers it is unanswerable, unless it is not `labelled`."""

    id: str
    question: str
    context: str
    answers: tuple[Span, ...] = ()
    labelled: bool = True
    group: str = field(default="", compare=False)  # such as its document. A split keeps a group on one side.
    is_copy: bool = False  # --add_unanswerable has made it
    is_model_labelled: bool = field(default=False, compare=False)  # A model gave its answers, and nobody checked them.
    document: Document | None = field(default=None, compare=False, repr=False)  # whose whole text is the context
    passages: Sequence[Passage] = field(default=(), compare=False, repr=False)  # if any, read in the context's place

    @property
    def unanswerable(self) -> bool:
        return self.labelled and not self.answers

    @property
    def target(self) -> Span | None:
        """Returns the answer to train on: the first one that is in the context."""
        return next((answer for answer in self.answers if answer.start is not None), None)


def answers_by_question(examples: Iterable[Example]) -> dict[tuple[str, str], list[Span]]:
    """Groups the answers by context and question, as some files have a row for each answer."""
    answers: dict[tuple[str, str], list[Span]] = defaultdict(list)
    for example in examples:
        answers[example.context, example.question] += example.answers
    return answers


def with_answers_together(examples: Sequence[Example]) -> list[Example]:
    """Merges rows that repeat a question and its context with other answers, under the first one's id."""
    answers = {key: tuple(dict.fromkeys(own)) for key, own in answers_by_question(examples).items()}
    keyed = [((example.context, example.question), example) for example in examples]
    by_model = {key for key, example in keyed if example.is_model_labelled}
    scattered = {key for key, example in keyed if set(example.answers) != set(answers[key])}
    together = []
    for key, example in keyed:
        if key not in scattered:
            together.append(example)
        elif key in answers:
            merged = replace(example, answers=answers.pop(key), labelled=True)
            together.append(replace(merged, is_model_labelled=key in by_model))
    return together


def with_unique_ids(examples: list[Example]) -> list[Example]:
    """Adds #2, #3 and so on to repeated ids. An augmented training file may share its original's ids."""
    uses: Counter[str] = Counter()
    taken, unique = {example.id for example in examples}, []
    for example in examples:
        uses[example.id] += 1
        while uses[example.id] > 1 and f"{example.id}#{uses[example.id]}" in taken:  # as in a review sheet
            uses[example.id] += 1
        unique.append(example if uses[example.id] == 1 else replace(example, id=f"{example.id}#{uses[example.id]}"))
    return unique


def digest_of(examples: Iterable[Example]) -> str:
    """Hashes the contexts, questions and answers. Ids are left out, as they do not change what a model learns."""
    digest = hashlib.sha256()
    context = None
    for example in examples:
        if example.context != context:
            context = example.context
            digest.update(json.dumps(context).encode())
        answers = [(answer.text, answer.start) for answer in example.answers]
        digest.update(json.dumps([example.question, answers, example.labelled]).encode())
    return digest.hexdigest()


def dump_lines(examples: Iterable[Example]) -> Iterator[str]:
    """Yields JSON Lines that the reader reads back. An answer that is not in its context starts at -1."""
    for example in examples:
        answers = {
            "text": [answer.text for answer in example.answers],
            "answer_start": [-1 if answer.start is None else answer.start for answer in example.answers],
        }
        row = {"id": example.id, "question": example.question, "context": example.context, "answers": answers}
        row |= {GROUP: example.group} if example.group else {}
        yield json.dumps(row | ({LABELLED_BY: BY_MODEL} if example.is_model_labelled else {}))
