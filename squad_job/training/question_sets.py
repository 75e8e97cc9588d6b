"""Prepares a run's questions once, and gives every rank the windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from squad_job.cluster import Cluster
from squad_job.data.cache import WindowCache
from squad_job.data.examples import Example
from squad_job.data.selection import Selection
from squad_job.errors import InputError
from squad_job.files import fingerprint


@dataclass(frozen=True)
class QuestionSet:
    name: str
    windows: Any  # of the task's kind
    questions: int
    digest: str  # of the questions and answers
    examples: Sequence[Example]  # of a held-out set on rank 0, which decodes and scores; otherwise empty


@dataclass(frozen=True)
class RunData:
    train: QuestionSet | None
    held_out: list[QuestionSet]
    has_unanswerable: bool
    held_out_digest: str  # with names and ids, which the result files show


def prepare_data(
    select: Callable[[], Selection], windows: WindowCache, cluster: Cluster, *, overwrite: bool
) -> RunData:
    """Rank 0 reads and tokenizes. Another rank does so only if its host cannot see rank 0's cache."""
    select = cache(select)

    def parts() -> dict[str | None, list[Example]]:  # None names the training set.
        return {name: part for name, part in [(None, select().train), *select().held_out.items()] if part}

    def summarise() -> tuple[dict[str | None, tuple[int, str]], bool, str]:
        sets = {name: (len(part), windows.prepare(part, overwrite=overwrite)) for name, part in parts().items()}
        ids = [[name, sets[name][1], [example.id for example in part]] for name, part in select().held_out.items()]
        return sets, select().has_unanswerable, fingerprint(ids)

    def open_set(name: str | None, questions: int, digest: str) -> QuestionSet:
        key = windows.key_for(digest)
        if key != keys[name] or (windows.open(key) is None and windows.prepare(parts()[name]) != digest):
            raise InputError("This host's data or tokenizer differs from rank 0's. Give all hosts the same files.")
        opened = windows.open(key)
        if opened is None:
            raise InputError("The windows vanished from --cache_dir as they were written. Choose another folder.")
        examples = parts()[name] if cluster.is_first and name is not None else []
        return QuestionSet(name or "", opened, questions, digest, examples)

    summaries, has_unanswerable, held_out_digest = cluster.from_first(summarise)
    keys = cluster.from_first(lambda: {name: windows.key_for(digest) for name, (_, digest) in summaries.items()})
    sets = cluster.in_turn(lambda: {name: open_set(name, *summary) for name, summary in summaries.items()})
    return RunData(sets.pop(None, None), list(sets.values()), has_unanswerable, held_out_digest)
