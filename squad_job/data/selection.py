"""Chooses the questions that a run trains on, and those that it is scored on."""

import logging
import math
import re
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from squad_job.config.groups import InputSettings, SelectionSettings
from squad_job.config.paths import NAMED_SET, prefix_of
from squad_job.data.examples import Example, with_answers_together, with_unique_ids
from squad_job.data.reading.datasets import named_file, read_tfds
from squad_job.data.reading.reader import Labels, Reading, ReadOptions, read_file, read_source
from squad_job.data.splits import Split, groups_of, hold_out, split_into_folds
from squad_job.data.unanswerable import COPIES, unanswerable_copies
from squad_job.errors import InputError

log = logging.getLogger(__name__)

BY_CONTEXT = "context"  # as --group_column, whatever the column of contexts is called


@dataclass(frozen=True)
class Selection:
    train: list[Example]
    held_out: dict[str, list[Example]]  # by the set's name, which may be empty; the first decides what is best
    # In the whole files, whatever --max_*_samples cuts off. It is None where the questions are only to be answered.
    has_unanswerable: bool | None
    whole_files: list[list[Example]] = field(default_factory=list)  # before any split or cut
    folds: list[Split] = field(default_factory=list)  # With these, `train` and `held_out` each have all the questions.

    @classmethod
    def to_answer(cls, examples: list[Example]) -> "Selection":
        return cls([], {"": examples}, None)


def select_examples(
    settings: SelectionSettings,
    train_examples: Any = None,
    eval_examples: Any = None,
    *,
    training: bool,
    labels: Labels = Labels.TRAINING,
    trained_on: Set[str] = frozenset(),
    needs_contexts: bool = True,
) -> Selection:
    """Reads the questions to train on and to score. A Python caller's examples take the place of the files.

    `trained_on` has the hashes of the contexts that the model has already been trained on, which are never held out.
    """
    options = ReadOptions.of(settings, labels).needing_contexts(needs_contexts)
    train_sources = list(settings.train_file) if train_examples is None else [train_examples]
    sets = by_set_name(settings.validation_file) if eval_examples is None else examples_by_set(eval_examples)
    fold_count = settings.folds if training else None
    if not (train_sources or sets):
        to_learn = [_read_named(settings, "train", options)] if training else []
        to_score = [_read_named(settings, "dev", options)]
        train = [example for reading in to_learn for example in reading.labelled_examples()]
        held_out = {"": to_score[0].labelled_examples()}
    elif training and not train_sources:
        raise InputError(
            "--validation_file turns --dataset off, so give --train_file too, or use the evaluate command."
        )
    else:
        with_groups = options.with_group(named_group(settings))
        to_learn = [read_source(each, with_groups, "train_examples") for each in train_sources if training or not sets]
        train = [e for each in to_learn for e in (each.examples if settings.teacher else each.labelled_examples())]
        train = _with_groups_in_use(train, settings.group_column)
        by_set = {name: [read_source(source, options, "eval_examples") for source in sets[name]] for name in sets}
        held_out = {name: _concatenated(readings) for name, readings in by_set.items()}
        to_score = [reading for readings in by_set.values() for reading in readings] or to_learn
        if not (held_out or fold_count):
            train, held_out[""] = hold_out(train, to_learn, settings.validation_split, trained_on, training=training)

    if labels is Labels.EVERY_SPAN:
        train, held_out = with_answers_together(train), {n: with_answers_together(own) for n, own in held_out.items()}
    has_unanswerable = any(example.unanswerable for part in (train, *held_out.values()) for example in part)
    train, folds = train[: settings.max_train_samples], []
    if fold_count:
        train = with_unique_ids(train)
        folds, held_out = split_into_folds(train, fold_count), {"": [each for each in train if each.labelled]}
    train = [each for each in train if each.target or not each.answers or labels is Labels.GENERATIVE]
    if training and not train:
        raise InputError("No training question has its answer in its context. Raise --max_train_samples, or add data.")
    held_out = {name: examples[: settings.max_eval_samples] for name, examples in held_out.items()}
    whole_files = [reading.examples for reading in (*to_learn, *(to_score if to_score is not to_learn else ()))]
    selection = Selection(train if training else [], held_out, has_unanswerable, whole_files, folds)
    return _with_copies(selection, settings.add_unanswerable) if settings.add_unanswerable else selection


def named_group(settings: SelectionSettings) -> str | None:
    """Returns the column that --group_column names, if that is not the contexts'."""
    return None if settings.group_column == BY_CONTEXT else settings.group_column


def _with_groups_in_use(examples: list[Example], group_column: str | None) -> list[Example]:
    """Drops the groups if the user splits by context, or if by default they would leave nothing to hold out."""
    if not any(example.group for example in examples):
        return examples
    if group_column == BY_CONTEXT or (not group_column and len(set(groups_of(examples).values())) < 2):
        return [replace(example, group="") for example in examples]
    return examples


def _with_copies(selection: Selection, ratio: float) -> Selection:
    """Adds unanswerable copies to the training questions, and those of the first held-out set as a set of their own.

    Each side of a split takes only its own contexts, so that no held-out context is trained on.
    """
    if COPIES in selection.held_out:
        raise InputError(f"--add_unanswerable scores its copies as the set {COPIES}. Give your own set another name.")
    to_learn = unanswerable_copies(selection.train, ratio) if selection.train else []
    if selection.train and not to_learn:
        raise InputError(
            "--add_unanswerable found no other context to pair a question with. It takes one that lacks the answer, "
            "and that the same question is not already asked of, among those that the run or its fold trains on. Add "
            "questions about other contexts, or write the unanswerable ones yourself and drop the flag."
        )
    wanted = math.ceil(ratio * sum(bool(example.answers) for example in selection.train))
    if len(to_learn) < wanted:
        log.warning(
            "--add_unanswerable made only %d of %d copies, as too few other contexts lack the answers. For more, add "
            "questions about other contexts.",
            *(len(to_learn), wanted),
        )
    parts = [fold.held_out for fold in selection.folds] or list(selection.held_out.values())[:1]
    to_score = [copy for part in parts for copy in unanswerable_copies(part, ratio)]
    if not to_score:
        log.warning(
            "No unanswerable copy is scored, as no held-out question has another held-out context to be paired with. "
            "Hold out more contexts, with --validation_split or with fewer --folds."
        )
    held_out = selection.held_out | ({COPIES: to_score} if to_score else {})
    return replace(selection, train=[*selection.train, *to_learn], held_out=held_out, has_unanswerable=True)


def select_to_answer(
    settings: InputSettings, source: Any, limit: int | None = None, *, needs_contexts: bool = True
) -> Selection:
    """Reads questions to answer. Any labels are dropped, so that none can affect an answer."""
    examples = read_source(source, ReadOptions.of(settings, Labels.NONE).needing_contexts(needs_contexts)).examples[
        :limit
    ]
    return Selection.to_answer([replace(example, answers=(), labelled=False) for example in examples])


def examples_by_set(examples: Any) -> dict[str, list[Any]]:
    """Maps each set's name to its sources, for the `eval_examples` of a Python caller."""
    if not isinstance(examples, dict):
        return {"": [examples]}
    if not examples or not all(re.fullmatch(r"[\w.-]+", str(name)) for name in examples):
        raise InputError("eval_examples as a dict must map names, of letters and digits, to sets of examples.")
    return {str(name): [each] for name, each in examples.items()}


def data_files(settings: InputSettings) -> list[str]:
    return list(chain(settings.train_file, *by_set_name(settings.validation_file).values()))


def describe_set(
    settings: InputSettings, name: str, *, is_held_out: bool = True, shown: Callable[[str], str] = str
) -> str:
    """Says in words where a scored set came from, with each file's path as `shown` gives it.

    A set is not held out if the model was trained on all of it.
    """
    by_name, train_files = by_set_name(settings.validation_file), " and ".join(map(shown, settings.train_file))
    if settings.add_unanswerable and name == COPIES:
        first = describe_set(settings, next(iter(by_name), ""), is_held_out=is_held_out, shown=shown)
        return f"unanswerable copies of {first}"
    if files := by_name.get(name):
        described = " and ".join(map(shown, files))
    elif settings.train_file and settings.folds and is_held_out:
        described = f"{train_files}, cross-validated in {settings.folds} folds"
    elif settings.train_file:
        described = f"{'the held-out part of ' * is_held_out}{train_files}"
    else:
        described = f"the dev set of {settings.dataset}"
    return described + (f", up to its first {settings.max_eval_samples} questions" if settings.max_eval_samples else "")


def _read_named(settings: InputSettings, split: str, options: ReadOptions) -> Reading:
    if settings.dataset.startswith("tfds:"):
        return read_tfds(settings.dataset, split, prefix_of(settings), options)
    return read_file(named_file(settings.dataset, split, prefix_of(settings)), options)


def by_set_name(entries: tuple[str, ...]) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for entry in entries:
        named = None if Path(entry).exists() else NAMED_SET.fullmatch(entry)
        name, file = named.groups() if named else ("", entry)
        sets.setdefault(name, []).append(file)
    return sets


def _concatenated(readings: list[Reading]) -> list[Example]:
    """Joins the files of one set. Ids must be unique: a clash is refused, unless the reader made the ids up."""
    by_id: dict[str, Example] = {}
    pool = []
    for reading in readings:
        for example in reading.labelled_examples():
            first = by_id.setdefault(example.id, example) if reading.has_ids else example
            if first is example:
                pool.append(example)
            elif first != example:
                raise InputError(
                    f"The id {example.id} in {reading.name} is also another question's, in an earlier "
                    "--validation_file. Score the files apart, as NAME=FILE."
                )
    return with_unique_ids(pool)
