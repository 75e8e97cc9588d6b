"""Answers questions from documents: the model reads each question's passages, and their answers are ranked together."""

import logging
from collections import defaultdict
from collections.abc import Collection as Names
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from squad_job.config import Config
from squad_job.config.paths import cache_dir_of
from squad_job.data.documents.collection import Collection
from squad_job.data.documents.document import Document, Passage
from squad_job.data.documents.folders import Documents, read_documents
from squad_job.data.documents.reading import DocumentReader
from squad_job.data.examples import Example
from squad_job.data.overlap import normalized
from squad_job.data.question_sets import QuestionSets
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import Selection
from squad_job.errors import InputError, clipped
from squad_job.inference.answering import Answered, AnsweringModel, Changes, Select
from squad_job.runs.paths import is_own_output

if TYPE_CHECKING:
    from squad_job.inference.ensembles.ensemble import Ensemble

log = logging.getLogger(__name__)


def documents_in(names: Sequence[str], config: Config, other_inputs: Names[str] = ()) -> Documents:
    """Reads --context_file. A folder may also hold the job's own output and its `other_inputs`, which are skipped."""
    inputs = {Path(name).expanduser().resolve() for name in other_inputs}
    reader = DocumentReader(config.encoding, cache_dir_of(config))
    return read_documents(names, reader, lambda path: is_own_output(path, config) or path.resolve() in inputs)


def collection_in(names: Sequence[str] | None, config: Config, other_inputs: Names[str] = ()) -> Collection | None:
    """Reads and indexes --context_file, if it was given, and says so if a question will get only a part of it."""
    if not names:
        return None
    collection = Collection(documents_in(names, config, other_inputs))
    if count := collection.to_retrieve(config.retrieve):
        total = len(collection.passages)
        log.info("Each question gets its %d best of %d passages. To read them all, pass --retrieve 0.", count, total)
    return collection


def put_to(collection: Collection, example: Example, count: int | None) -> Example:
    """Gives a question the passages that are to be read in the place of its context."""
    return replace(example, passages=collection.retrieve(example.question, count))


def put_to_each(documents: Sequence[Document], questions: Sequence[str], count: int | None) -> list[Example]:
    """Puts every question to every document. Each is read whole, unless `count` says how many of its passages."""
    examples = []
    for document in documents:
        alone = Collection(Documents([document], {})) if count else None
        for number, question in enumerate(questions):
            passages = alone.retrieve(question, count) if alone else [Passage.whole(document)]
            examples.append(Example(f"{number}:{document.name}", question, "", labelled=False, passages=passages))
    return examples


def from_collection(collection: Collection | None, selection: Selection, count: int | None) -> Selection:
    """Puts the selected questions to the collection, if there is one."""
    if collection is None:
        return selection
    sets = {name: [put_to(collection, each, count) for each in own] for name, own in selection.held_out.items()}
    return replace(selection, held_out=sets)


def require_self_contained(examples: Sequence[Example]) -> None:
    """Refuses to score questions such as "Who are the parties?", whose answer depends on which document is meant."""
    answers: dict[str, dict[str, frozenset[str]]] = defaultdict(dict)
    for each in examples:
        about = each.id if each.context == each.question else each.context  # as in a file with no contexts
        answers[normalized(each.question)][about] = frozenset(normalized(one.text) for one in each.answers)
    varying = {question for question, by_context in answers.items() if len(set(by_context.values())) > 1}
    unclear = [each for each in examples if normalized(each.question) in varying]
    if 2 * len(unclear) > len(examples):
        raise InputError(
            f"Most of these questions, such as {clipped(unclear[0].question)!r}, have another answer in each document, "
            "so no one answer from the collection can be right. Drop --context_file, or ask questions that say which "
            "document they mean."
        )


def to_read(example: Example) -> list[Example]:
    """Lists what the model reads for a question: a copy about each of its passages, or else the question itself."""
    return [Example(example.id, example.question, each.text, labelled=False) for each in example.passages] or [example]


def answer_with_passages(
    model: "AnsweringModel | Ensemble", select: Select, *, cached: bool = True, changes: Changes = ()
) -> Answered:
    """Does what `model.answer` does, but a question that has passages is answered from those."""
    asked = Selection.to_answer([])

    def select_passages(labels: Labels) -> Selection:
        nonlocal asked
        asked = select(labels)
        sets = {name: [one for each in own for one in to_read(each)] for name, own in asked.held_out.items()}
        return replace(asked, held_out=sets)

    answered = model.answer(select_passages, cached=cached, changes=changes)
    if not any(example.passages for examples in asked.held_out.values() for example in examples):
        return answered
    results = {name: each.pooled_by_question(asked.held_out[name]) for name, each in answered.results.items()}
    if asked.has_unanswerable is not None:
        results = {name: model.with_caveats(name, each) for name, each in results.items()}
    return replace(answered, questions=QuestionSets.of(asked), results=results).calibrated(model.calibration)
