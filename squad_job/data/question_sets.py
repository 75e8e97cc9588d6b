"""Describes a job's sets of questions, and makes their windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from squad_job.config.groups import PathSettings
from squad_job.config.paths import readable_caches_of, require_writable_cache, shared_cache_of
from squad_job.data.cache import WindowCache, Windowing
from squad_job.data.examples import Example, digest_of
from squad_job.data.selection import Selection
from squad_job.errors import InputError
from squad_job.runtime.background import Background
from squad_job.runtime.files import fingerprint

_SAMPLE_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class QuestionSet:
    name: str
    questions: int
    digest: str  # of the questions and answers
    examples: Sequence[Example] = ()  # on rank 0, which decodes and scores
    windows: Any = None  # of the task's kind, once they are made
    caveats: Sequence[str] = ()  # on rank 0: what a reader of the scores must know
    seen: frozenset[str] = frozenset()  # on rank 0: the ids of the questions that the model was trained on


@dataclass(frozen=True)
class QuestionSets:
    train: QuestionSet | None
    held_out: list[QuestionSet]
    has_unanswerable: bool | None  # None where the questions are only to be answered
    held_out_digest: str  # with names and ids, which the result files show
    folds_digest: str = ""  # of which questions each fold holds out
    trained_contexts: str = ""  # on rank 0: the hashes of all that the model will have been trained on

    @classmethod
    def of(cls, selection: Selection) -> "QuestionSets":
        """Describes the sets without their examples or windows, so that it is cheap to send to other ranks."""
        train = QuestionSet("", len(selection.train), digest_of(selection.train)) if selection.train else None
        held_out = [QuestionSet(name, len(part), digest_of(part)) for name, part in selection.held_out.items()]
        ids = [[each.name, each.digest, [example.id for example in selection.held_out[each.name]]] for each in held_out]
        by_model = [each.id for part in selection.held_out.values() for each in part if each.is_model_labelled]
        ids += [["model-labelled", by_model]] if by_model else []
        folds = fingerprint([digest_of(fold.held_out) for fold in selection.folds]) if selection.folds else ""
        return cls(train, held_out, selection.has_unanswerable, fingerprint(ids), folds)

    def tokenized_in_memory(self, selection: Selection, windowing: Windowing) -> "QuestionSets":
        """Adds the held-out examples and their windows, without the cache, which a few questions do not repay."""
        parts = zip(self.held_out, selection.held_out.values(), strict=True)
        return replace(self, held_out=[replace(each, examples=own, windows=windowing.make(own)) for each, own in parts])


class Questions:
    """Tokenizes the sets into the cache in the background, and memory-maps their windows.

    `select` gives the examples, and should cache them. A rank that finds the windows in its cache never calls it.
    """

    def __init__(
        self,
        select: Callable[[], Selection],
        sets: QuestionSets,
        settings: PathSettings,
        windowing: Windowing,
        training_windowing: Windowing | None = None,
    ) -> None:
        self._select, self._described, self._settings = select, sets, settings
        self._sets = [each for each in (sets.train, *sets.held_out) if each]
        self._held_out_cache, self._training_cache = (
            WindowCache(readable_caches_of(settings), each, shared_cache_of(settings))
            for each in (windowing, training_windowing or windowing)
        )
        self._tokenizing = Background("tokenizing")

    def selection(self) -> Selection:
        return self._select()

    def start_tokenizing(self) -> None:
        require_writable_cache(self._settings)
        for each in reversed(self._sets):  # The held-out sets come first, as one may be refused.
            prepare = partial(self._cache_of(each).prepare, overwrite=self._settings.overwrite_cache)
            self._tokenizing.start(partial(prepare, self._examples(each), each.digest))

    def sample(self, questions: int) -> tuple[Any, float]:
        """Returns the windows of an evenly spread sample of training questions, and an estimate of the total number."""
        train = self._select().train
        chosen = train[:: math.ceil(len(train) / questions)]
        chosen = chosen[:: math.ceil(sum(len(example.context) for example in chosen) / _SAMPLE_CHARACTERS) or 1]
        for questions_to_try in (chosen, train):  # All of a small sample may be left out.
            if windows := self._training_cache.windowing.make(questions_to_try):
                return windows, len(windows) * len(train) / len(questions_to_try)
        raise InputError(
            "No training question fits --max_seq_length with a part of its context that is known to hold its "
            "answer. Raise it, or shorten the contexts."
        )

    def wait(self) -> list[str]:
        """Waits until the tokenizing has ended, and returns each set's key in the cache."""
        self._tokenizing.wait()
        return [self._cache_of(each).key_for(each.digest) for each in self._sets]

    def open(self, keys: list[str], *, with_examples: bool = True) -> QuestionSets:
        """Returns the sets with their windows, building any that this host's cache lacks. Call it only once."""
        opened = [
            replace(each, windows=self._windows_of(each, key), examples=self._examples(each) if with_examples else ())
            for each, key in zip(self._sets, keys, strict=True)
        ]
        del self._select  # Frees the training examples, once the caller has done with them.
        return replace(self._described, train=opened.pop(0) if self._described.train else None, held_out=opened)

    def close(self) -> None:
        self._tokenizing.close()

    def _examples(self, questions: QuestionSet) -> list[Example]:
        selection = self._select()
        return selection.train if questions is self._described.train else selection.held_out[questions.name]

    def _cache_of(self, questions: QuestionSet) -> WindowCache:
        return self._training_cache if questions is self._described.train else self._held_out_cache

    def _windows_of(self, questions: QuestionSet, key: str) -> Any:
        """Opens a set's cached windows, or builds them if this host lacks them. Its key must match rank 0's `key`."""
        own = self._cache_of(questions)
        missing = (windows := own.open(key)) is None
        if own.key_for(digest_of(self._examples(questions)) if missing else questions.digest) != key:
            raise InputError("This host's data or tokenizer differs from rank 0's. Give all hosts the same files.")
        if missing:
            require_writable_cache(self._settings)
            own.prepare(self._examples(questions), questions.digest)
            windows = own.open(key)
        if windows is None:
            raise InputError("The windows vanished from --cache_dir as they were written. Choose another folder.")
        return windows
