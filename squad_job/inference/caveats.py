"""Finds what a reader of the scores must know about the data, such as questions that were trained on."""

import logging
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace

from squad_job.data.examples import Example
from squad_job.data.overlap import Overlap, packed, training_hashes
from squad_job.data.question_sets import QuestionSet, QuestionSets
from squad_job.evaluation.languages import language_hint
from squad_job.evaluation.results import Results
from squad_job.tasks.base import Task

log = logging.getLogger(__name__)


def with_caveats(
    data: QuestionSets, task: Task, trained_on: Set[str], out_of_fold: Mapping[str, Results] | None = None
) -> QuestionSets:
    """Adds and logs each set's caveats, if it has its examples, and drops the training examples.

    `trained_on` has the hashes from the model's earlier runs. With `out_of_fold`, the folds are what is scored.
    """
    if not data.held_out[0].examples:
        return data
    train = data.train.examples if data.train else ()
    are_scored = are_labelled(data.held_out[0].examples)
    trained = training_hashes(train) | trained_on if train else trained_on  # A copy would slow each call to answer.

    def of_held_out(questions: QuestionSet) -> QuestionSet:
        are_copies = questions.examples[0].is_copy  # Of course their windows hold no answer.
        notes = [] if are_copies else list(task.advice_on(questions.windows))
        if not are_scored:
            return replace(questions, caveats=among("given", notes))
        if out_of_fold:
            overlap = Overlap.of(questions.examples, trained_on).with_folds(out_of_fold[questions.name].seen)
        else:
            overlap = Overlap.of(questions.examples, trained)
        notes = [*filter(None, [overlap.warning]), *notes]
        hint = language_hint(questions.examples, task.settings.language)
        caveats = [*among(questions.name or "scored", notes), *filter(None, [hint])]
        caveats += out_of_fold[questions.name].caveats if out_of_fold else ()
        return replace(questions, caveats=caveats, seen=overlap.seen)

    data = replace(
        data, held_out=list(map(of_held_out, data.held_out)), trained_contexts=packed(trained) if train else ""
    )
    if data.train:
        notes = list(task.advice_on_training(train, data.train.windows))
        if by_model := sum(example.is_model_labelled for example in train):
            notes.append(f"{by_model} of {len(train)} are model-labelled.")
        data = replace(data, train=replace(data.train, examples=(), caveats=among("training", notes)))
    found = (caveat for questions in (data.train, *data.held_out) if questions for caveat in questions.caveats)
    for warning in dict.fromkeys(found):
        log.warning("%s", warning)
    return data


def are_labelled(examples: Sequence[Example]) -> bool:
    """Tells questions that are scored from those that are only answered."""
    return any(example.labelled for example in examples)


def with_caveats_of_results(set_name: str, results: Results, trained_on: Set[str]) -> Results:
    """Marks the questions that a model was trained on, and adds and logs warnings of them and of the language."""
    overlap = Overlap.of(results.examples, trained_on)
    caveats = among(set_name or "scored", filter(None, [overlap.warning]))
    caveats += filter(None, [language_hint(results.examples, results.language)])
    for caveat in caveats:
        log.warning("%s", caveat)
    return replace(results, caveats=[*caveats, *results.caveats], seen=overlap.seen)


def among(set_name: str, notes: Iterable[str]) -> list[str]:
    return [f"Among the {set_name} questions, {note}" for note in notes]
