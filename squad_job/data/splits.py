"""Splits questions into those to train on and those to score, keeping each context and each group on one side."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

from squad_job.data.examples import Example, with_unique_ids
from squad_job.data.overlap import context_hash
from squad_job.data.reading.reader import Reading
from squad_job.errors import InputError, count_of

log = logging.getLogger(__name__)


class Split(NamedTuple):
    train: list[Example]
    held_out: list[Example]


def groups_of(examples: Sequence[Example]) -> dict[str, str]:
    """Maps each context to a name for its group. Groups that share a context, apart from case and spaces, are one."""
    from scipy.cluster.hierarchy import DisjointSet

    hashes = {context: context_hash(context) for context in {example.context for example in examples}}
    links = {(hashes[example.context], f"\0{example.group}") for example in examples if example.group}
    joined = DisjointSet([*hashes.values(), *(group for _, group in links)])
    for link in links:
        joined.merge(*link)
    names = {member: name for members in joined.subsets() for name in [min(members)] for member in members}
    return {context: names[own] for context, own in hashes.items()}


def hold_out(
    examples: list[Example], readings: list[Reading], share: float, trained_on: Set[str], *, training: bool
) -> Split:
    """Holds out whole groups, chosen by their hash: runs with other seeds are scored on the same questions."""
    labelled = _labelled(examples)
    tables = [reading for reading in readings if reading.is_a_table]
    in_tables = {e.context for table in tables for e in table.examples}.union(*(t.unfinished_contexts for t in tables))

    def digest(group: str) -> tuple[bytes, str]:
        # A table holds out the same contexts, whichever line ends it was saved with.
        return _digest(group.replace("\r\n", "\n") if group in in_tables else group), group

    if any(example.group for example in examples):
        unit, group_of, unfinished = "group", groups_of(examples), set()
    else:
        unit, group_of = "context", {example.context: example.context for example in examples}
        # Rows with an unfinished label keep their places, so that finishing one moves no other across the split.
        unfinished = {context for reading in readings for context in reading.unfinished_contexts}
    groups = sorted({group_of[example.context] for example in labelled}, key=digest)
    seen = {group for context, group in group_of.items() if trained_on and context_hash(context) in trained_on}
    unseen = [group for group in groups if group not in seen]
    places = sorted({*groups, *unfinished}, key=digest) if unfinished else groups
    held = set(places[: min(max(round(share * len(places)), 1), len(places) - 1)]).intersection(unseen)
    held -= {groups[-1]} if len(held) == len(groups) else set()
    reasons = {
        "--validation_split is 0": not share,
        f"the data has a single {unit}": len(groups) < 2,
        f"the model has been trained on every {unit}": not unseen,
        f"only one {unit} is new to the model": training and not held and len(unseen) == 1,
    }
    if reason := next(filter(reasons.get, reasons), None):
        log.warning("Nothing is held out, as %s: the scores are for the training data. See --validation_file.", reason)
        return Split(examples, with_unique_ids(labelled))
    held = held or {unseen[0]}
    train = [example for example in examples if group_of[example.context] not in held]
    return Split(train, with_unique_ids([example for example in labelled if group_of[example.context] in held]))


def split_into_folds(examples: list[Example], count: int) -> list[Split]:
    """Holds each labelled question out in one of `count` splits. The largest groups go first, to the smallest fold."""
    group_of = groups_of(examples)
    sizes = Counter(group_of[example.context] for example in _labelled(examples))
    if len(sizes) < count:
        has_groups = any(example.group for example in examples)
        unit = "group" if has_groups else "context"
        fixes = [f"give --folds {len(sizes)}"] * (len(sizes) > 1)
        fixes += ["pass --group_column context to split them" if has_groups else "add questions about other contexts"]
        raise InputError(
            f"--folds is {count}, but the labelled questions are in only {count_of(len(sizes), unit)}, "
            f"and each must stay whole in one fold. To fix it, {', or '.join(fixes)}."
        )
    fold_of, filled = {}, [0] * count
    for group in sorted(sizes, key=lambda group: (-sizes[group], _digest(group))):
        fold_of[group] = smallest = filled.index(min(filled))
        filled[smallest] += sizes[group]
    folds = [(example, fold_of.get(group_of[example.context])) for example in examples]
    return [
        Split([e for e, own in folds if own != fold], [e for e, own in folds if own == fold and e.labelled])
        for fold in range(count)
    ]


def _labelled(examples: list[Example]) -> list[Example]:
    if not (labelled := [example for example in examples if example.labelled]):
        raise InputError("No training question has an answer, so none can be held out. Give a --validation_file.")
    return labelled


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
