"""Reads a job's questions once, on rank 0, and gives every rank their windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

from squad_job.config.groups import PathSettings
from squad_job.config.paths import readable_caches_of, require_writable_cache, shared_cache_of
from squad_job.data.cache.windows import WindowCache, Windowing
from squad_job.data.examples import Example, digest_of
from squad_job.data.selection import Selection
from squad_job.errors import InputError
from squad_job.runtime.background import Background
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.files import fingerprint

T = TypeVar("T")
_SAMPLE_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class QuestionSet:
    name: str
    questions: int
    digest: str  # of the questions and answers
    examples: Sequence[Example] = ()  # of a held-out set on rank 0, which decodes and scores
    windows: Any = None  # of the task's kind, once they are made
    caveats: Sequence[str] = ()  # on rank 0: what a reader of the scores must know
    seen: frozenset[str] = frozenset()  # on rank 0: the ids of the questions that the model was trained on


@dataclass(frozen=True)
class QuestionSets:
    train: QuestionSet | None
    held_out: list[QuestionSet]
    has_unanswerable: bool | None  # None where the questions are only to be answered
    held_out_digest: str  # with names and ids, which the result files show
    trained_contexts: str = ""  # on rank 0: the hashes of all that the model will have been trained on

    @classmethod
    def of(cls, selection: Selection) -> "QuestionSets":
        """Describes the sets without their examples or windows, so that it is cheap to send to other ranks."""
        train = QuestionSet("", len(selection.train), digest_of(selection.train)) if selection.train else None
        held_out = [QuestionSet(name, len(part), digest_of(part)) for name, part in selection.held_out.items()]
        ids = [[each.name, each.digest, [example.id for example in selection.held_out[each.name]]] for each in held_out]
        return cls(train, held_out, selection.has_unanswerable, fingerprint(ids))


class DataPreparation:
    """Reads and tokenizes on rank 0, in the background. Another rank does so only if it cannot see rank 0's cache.

    Every rank makes one, and calls the same methods.
    """

    def __init__(self, select: Callable[[], Selection], cluster: Cluster) -> None:
        self._select, self._cluster = cache(select), cluster
        self._tokenizing = Background("tokenizing")
        self.without_windows = data = cluster.on_rank_zero(lambda: QuestionSets.of(self._select()))
        if cluster.is_rank_zero:
            held_out = [replace(each, examples=self._select().held_out[each.name]) for each in data.held_out]
            self.without_windows = replace(data, held_out=held_out)

    def start_tokenizing(self, windowing: Windowing, settings: PathSettings, training: Windowing | None = None) -> None:
        """Starts to fill the cache. `training` makes the training set's windows, where those differ from the rest."""
        self._cluster.on_every_rank(lambda: require_writable_cache(settings))
        self._held_out_cache, self._training_cache = (
            WindowCache(readable_caches_of(settings), each, shared_cache_of(settings))
            for each in (windowing, training or windowing)
        )
        for each in reversed(self._sets()) if self._cluster.is_rank_zero else ():  # A held-out set may be refused.
            prepare = partial(self._cache_of(each).prepare, overwrite=settings.overwrite_cache)
            self._tokenizing.start(partial(prepare, self._examples(each), each.digest))

    def tokenized_in_memory(self, windowing: Windowing) -> QuestionSets:
        """Tokenizes a few held-out questions without the cache, in place of `start_tokenizing` and `finish`."""
        data = self.without_windows
        made = self._cluster.on_rank_zero(lambda: [windowing.make(each.examples) for each in data.held_out])
        return replace(
            data, held_out=[replace(each, windows=own) for each, own in zip(data.held_out, made, strict=True)]
        )

    def sample(self, questions: int) -> tuple[Any, float]:
        """Returns the windows of an evenly spread sample of training questions, and an estimate of the total number."""

        def make() -> tuple[Any, float]:
            train = self._select().train
            chosen = train[:: -(-len(train) // questions)]
            chosen = chosen[:: -(-sum(len(example.context) for example in chosen) // _SAMPLE_CHARACTERS) or 1]
            for questions_to_try in (chosen, train):  # All of a small sample may be left out.
                if windows := self._training_cache.windowing.make(questions_to_try):
                    return windows, len(windows) * len(train) / len(questions_to_try)
            raise InputError(
                "No training question fits --max_seq_length with a part of its context that is known to hold its "
                "answer. Raise it, or shorten the contexts."
            )

        return self._cluster.on_rank_zero(make)

    def measure(self, measure: Callable[[list[list[Example]]], T]) -> T:
        """Applies a function to each file's questions on rank 0, and gives every rank the result."""
        return self._cluster.on_rank_zero(lambda: measure(self._select().whole_files))

    @property
    def training_examples(self) -> list[Example]:
        """Returns the training examples on rank 0, and none on the others. Use it before `finish`."""
        return self._select().train if self._cluster.is_rank_zero else []

    def finish(self) -> QuestionSets:
        def cache_keys() -> list[str]:
            self._tokenizing.wait()
            return [self._cache_of(each).key_for(each.digest) for each in self._sets()]

        keys, data = self._cluster.on_rank_zero(cache_keys), self.without_windows
        opened = self._cluster.rank_zero_first(lambda: list(map(self._open, self._sets(), keys)))
        self.close()
        return replace(data, train=opened.pop(0) if data.train else None, held_out=opened)

    def close(self) -> None:
        self._tokenizing.close()
        self._select.cache_clear()

    def _sets(self) -> list[QuestionSet]:
        return [each for each in (self.without_windows.train, *self.without_windows.held_out) if each]

    def _examples(self, questions: QuestionSet) -> list[Example]:
        selection = self._select()
        return selection.train if questions is self.without_windows.train else selection.held_out[questions.name]

    def _cache_of(self, questions: QuestionSet) -> WindowCache:
        return self._training_cache if questions is self.without_windows.train else self._held_out_cache

    def _open(self, questions: QuestionSet, key: str) -> QuestionSet:
        own = self._cache_of(questions)
        missing = (windows := own.open(key)) is None
        if own.key_for(digest_of(self._examples(questions)) if missing else questions.digest) != key:
            raise InputError("This host's data or tokenizer differs from rank 0's. Give all hosts the same files.")
        if missing:
            own.prepare(self._examples(questions), questions.digest)
            windows = own.open(key)
        if windows is None:
            raise InputError("The windows vanished from --cache_dir as they were written. Choose another folder.")
        return replace(questions, windows=windows)
