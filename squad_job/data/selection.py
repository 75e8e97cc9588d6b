"""Chooses the questions that a run trains on, and those that it is scored on."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from squad_job.config.groups import InputSettings, SelectionSettings
from squad_job.config.paths import NAMED_SET, prefix_of
from squad_job.data.examples import Example, with_answers_together
from squad_job.data.overlap import context_hash
from squad_job.data.reading.datasets import named_file, read_tfds
from squad_job.data.reading.reader import Labels, Reading, ReadOptions, read_file, read_source
from squad_job.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    train: list[Example]
    held_out: dict[str, list[Example]]  # by the set's name, which may be empty; the first decides what is best
    # In the whole files, whatever --max_*_samples cuts off. It is None where the questions are only to be answered.
    has_unanswerable: bool | None
    whole_files: list[list[Example]] = field(default_factory=list)  # before any split or cut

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
) -> Selection:
    """Reads the questions to train on and to score. A Python caller's examples take the place of the files.

    `trained_on` has the hashes of the contexts that the model has already been trained on, which are never held out.
    """
    options = ReadOptions.of(settings, labels)
    train_sources = list(settings.train_file) if train_examples is None else [train_examples]
    sets = _by_set_name(settings.validation_file) if eval_examples is None else _examples_by_set(eval_examples)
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
        to_learn = [read_source(source, options, "train_examples") for source in train_sources if training or not sets]
        train = [e for each in to_learn for e in (each.examples if settings.teacher else each.labelled_examples())]
        by_set = {name: [read_source(source, options, "eval_examples") for source in sets[name]] for name in sets}
        held_out = {name: _concatenated(readings) for name, readings in by_set.items()}
        to_score = [reading for readings in by_set.values() for reading in readings] or to_learn
        if not held_out:
            train, held_out[""] = _split(train, to_learn, settings.validation_split, trained_on, training=training)

    if labels is Labels.EVERY_SPAN:
        train, held_out = with_answers_together(train), {n: with_answers_together(own) for n, own in held_out.items()}
    has_unanswerable = any(example.unanswerable for part in (train, *held_out.values()) for example in part)
    train = [e for e in train[: settings.max_train_samples] if e.target or not e.answers or labels is Labels.GENERATIVE]
    if training and not train:
        raise InputError("No training question has its answer in its context. Raise --max_train_samples, or add data.")
    held_out = {name: examples[: settings.max_eval_samples] for name, examples in held_out.items()}
    whole_files = [reading.examples for reading in (*to_learn, *(to_score if to_score is not to_learn else ()))]
    return Selection(train if training else [], held_out, has_unanswerable, whole_files)


def select_to_answer(settings: InputSettings, source: Any, limit: int | None = None) -> Selection:
    """Reads questions to answer. Any labels are dropped, so that none can affect an answer."""
    examples = read_source(source, ReadOptions.of(settings, Labels.NONE)).examples[:limit]
    return Selection.to_answer([replace(example, answers=(), labelled=False) for example in examples])


def _examples_by_set(examples: Any) -> dict[str, list[Any]]:
    if not isinstance(examples, dict):
        return {"": [examples]}
    if not examples or not all(re.fullmatch(r"[\w.-]+", str(name)) for name in examples):
        raise InputError("eval_examples as a dict must map names, of letters and digits, to sets of examples.")
    return {str(name): [each] for name, each in examples.items()}


def data_files(settings: InputSettings) -> list[str]:
    return list(chain(settings.train_file, *_by_set_name(settings.validation_file).values()))


def describe_set(settings: InputSettings, name: str, *, is_held_out: bool = True) -> str:
    """Says in words where a scored set came from. It is not held out if the model was trained on all of it."""
    if files := _by_set_name(settings.validation_file).get(name):
        described = " and ".join(files)
    elif settings.train_file:
        described = f"{'the held-out part of ' * is_held_out}{' and '.join(settings.train_file)}"
    else:
        described = f"the dev set of {settings.dataset}"
    return described + (f", up to its first {settings.max_eval_samples} questions" if settings.max_eval_samples else "")


def _read_named(settings: InputSettings, split: str, options: ReadOptions) -> Reading:
    if settings.dataset.startswith("tfds:"):
        return read_tfds(settings.dataset, split, prefix_of(settings), options)
    return read_file(named_file(settings.dataset, split, prefix_of(settings)), options)


def _by_set_name(entries: tuple[str, ...]) -> dict[str, list[str]]:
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


def _split(
    examples: list[Example], readings: list[Reading], share: float, trained_on: Set[str], *, training: bool
) -> tuple[list[Example], list[Example]]:
    """Holds out whole contexts, chosen by their hash: runs with other seeds are scored on the same questions."""
    labelled = [example for example in examples if example.labelled]
    if not labelled:
        raise InputError("No training question has an answer, so none can be held out. Give a --validation_file.")

    tables = [reading for reading in readings if reading.is_a_table]
    in_tables = {e.context for table in tables for e in table.examples}.union(*(t.unfinished_contexts for t in tables))

    def digest(context: str) -> tuple[bytes, str]:
        # A table holds out the same contexts, whichever line ends it was saved with.
        text = context.replace("\r\n", "\n") if context in in_tables else context
        return hashlib.sha256(text.encode(errors="surrogatepass")).digest(), context

    contexts = sorted({example.context for example in labelled}, key=digest)
    unseen = [text for text in contexts if context_hash(text) not in trained_on] if trained_on else contexts
    # Rows with an unfinished label keep their places, so that finishing one moves no other across the split.
    unfinished = {context for reading in readings for context in reading.unfinished_contexts}
    places = sorted({*contexts, *unfinished}, key=digest) if unfinished else contexts
    held = set(places[: min(max(round(share * len(places)), 1), len(places) - 1)]).intersection(unseen)
    held -= {contexts[-1]} if len(held) == len(contexts) else set()
    reasons = {
        "--validation_split is 0": not share,
        "the data has a single context": len(contexts) < 2,
        "the model has been trained on every context": not unseen,
        "only one context is new to the model": training and not held and len(unseen) == 1,
    }
    if reason := next(filter(reasons.get, reasons), None):
        log.warning("Nothing is held out, as %s: the scores are for the training data. See --validation_file.", reason)
        return examples, with_unique_ids(labelled)
    held = held or {unseen[0]}
    return [e for e in examples if e.context not in held], with_unique_ids([e for e in labelled if e.context in held])


def with_unique_ids(examples: list[Example]) -> list[Example]:
    """Adds #2, #3 and so on to repeated ids. An augmented training file may share its original's ids."""
    uses: Counter[str] = Counter()
    unique = []
    for example in examples:
        uses[example.id] += 1
        unique.append(example if uses[example.id] == 1 else replace(example, id=f"{example.id}#{uses[example.id]}"))
    return unique
