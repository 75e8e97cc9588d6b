"""Which questions a run trains on, and which it is scored on."""

import hashlib
import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.data.named import named_file
from squad_job.data.reader import read_examples
from squad_job.errors import InputError
from squad_job.places import prefix_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    train: list[Example]
    held_out: dict[str, list[Example]]  # by the set's name, which may be empty; the first decides what is best
    has_unanswerable: bool  # in the whole files, whatever --max_*_samples cuts off


def select_examples(config: Config, *, training: bool) -> Selection:
    if config.train_file or config.validation_file:
        train_files, set_files = list(config.train_file), _by_set_name(config.validation_file)
    else:
        prefix = prefix_of(config)
        train_files = [str(named_file(config.dataset, "train", prefix))] if training else []
        set_files = {"": [str(named_file(config.dataset, "dev", prefix))]}
    if training and not train_files:
        raise InputError(
            "--validation_file turns --dataset off, so give --train_file too, or use the evaluate command."
        )

    train = [example for name in train_files for example in read_examples(name)] if training or not set_files else []
    held_out = {name: _read_set(files) for name, files in set_files.items()}
    if not held_out:
        train, held_out[""] = _split(train, config.validation_split)
    has_unanswerable = any(example.unanswerable for part in (train, *held_out.values()) for example in part)
    return Selection(
        train[: config.max_train_samples] if training else [],
        {name: examples[: config.max_eval_samples] for name, examples in held_out.items()},
        has_unanswerable,
    )


def _by_set_name(entries: tuple[str, ...]) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for entry in entries:
        named = None if Path(entry).exists() else re.fullmatch(r"([\w.-]+)=(.+)", entry, re.DOTALL)
        name, file = named.groups() if named else ("", entry)
        sets.setdefault(name, []).append(file)
    return sets


def _read_set(files: list[str]) -> list[Example]:
    """Predictions are keyed by id, so ids must be unique within a set."""
    by_id: dict[str, Example] = {}
    for file in files:
        for example in read_examples(file):
            if by_id.setdefault(example.id, example) != example:
                raise InputError(
                    f"The id {example.id} in {file} is also another question's, in an earlier --validation_file. "
                    "Score the files apart, as NAME=FILE."
                )
    return list(by_id.values())


def _split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Holds out whole contexts, chosen by their hash: runs with other seeds are scored on the same questions."""
    contexts = sorted(
        {example.context for example in examples},
        key=lambda context: hashlib.sha256(context.encode(errors="surrogatepass")).digest(),
    )
    if not share or len(contexts) < 2:
        reason = "the data has a single context" if share else "--validation_split is 0"
        log.warning("Nothing is held out, as %s: the scores are for the training data. See --validation_file.", reason)
        return examples, _with_unique_ids(examples)
    held = set(contexts[: min(max(round(share * len(contexts)), 1), len(contexts) - 1)])
    return [e for e in examples if e.context not in held], _with_unique_ids([e for e in examples if e.context in held])


def _with_unique_ids(examples: list[Example]) -> list[Example]:
    """Training files may share ids, as an augmented set does with its original."""
    uses: Counter[str] = Counter()
    unique = []
    for example in examples:
        uses[example.id] += 1
        unique.append(example if uses[example.id] == 1 else replace(example, id=f"{example.id}#{uses[example.id]}"))
    return unique
