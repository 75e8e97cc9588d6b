"""Cuts contexts to fit the window that a model trains on, and finds the window that suits a training set."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from squad_job.data.examples import Example, Span
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.tasks.generative.windows import PromptWindowing, Window, prompt_of

_MOST_CHARACTERS_A_TOKEN = 32  # so that a whole book is not tokenized for each of its questions
_SLACK, _STEP = 8, 32  # Parts that are tokenized apart may have a few tokens fewer than their prompt.


class _Truncating(PromptWindowing):
    def _room_beside(self, target: np.ndarray) -> int:
        return min(self.max_length, self.shared_positions - len(target)) if self.shared_positions else self.max_length

    def _capped_prompts(self, examples: Sequence[Example]) -> Iterator[tuple[np.ndarray, int]]:
        """Gives each prompt with no more of its context than might fit, and the number of characters beyond that."""
        cuts = [max(len(example.context) - _MOST_CHARACTERS_A_TOKEN * self.max_length, 0) for example in examples]
        texts = [prompt_of(self.template, example, cut) for example, cut in zip(examples, cuts, strict=True)]
        return zip(self.wrapping.ids(self.encoder, texts), cuts, strict=True)


class KeepingAnswers(_Truncating):
    """Keeps the part of a long context that holds the answer, and leaves out a question for which none does."""

    def needed_length(self, examples: Sequence[Example], answer_room: int | None) -> int:
        """Estimates the window, up to `max_length`, that holds 99% of the prompts whole, and any that cannot be cut.

        What a target has beyond `answer_room` counts towards its prompt.
        """
        contexts = list(dict.fromkeys(example.context for example in examples))
        beginnings = [context[: _MOST_CHARACTERS_A_TOKEN * self.max_length] for context in contexts]
        tokens_of = dict(zip(contexts, map(len, self.encoder.ids(beginnings)), strict=True))
        empty_prompts = self.wrapping.ids(self.encoder, [prompt_of(self.template, e, len(e.context)) for e in examples])
        lengths = np.array([*map(len, empty_prompts)]) + _SLACK
        lengths += [self.template.count("{context}") * tokens_of[example.context] for example in examples]
        if answer_room is not None:
            lengths += [max(len(target) - answer_room, 0) for target in self._targets(examples)]
        needed = int(np.quantile(lengths, 0.99, method="higher"))
        for example, length in zip(examples, lengths.tolist(), strict=True):
            if needed < length <= self.max_length + _SLACK and example.answers and not _find_answer(example):
                needed = length
        return min(math.ceil(needed / _STEP) * _STEP, self.max_length)

    def _windows(self, examples: Sequence[Example], targets: list[np.ndarray]) -> Iterator[Window | None]:
        for example, target, (prompt, cut) in zip(examples, targets, self._capped_prompts(examples), strict=True):
            fits = not cut and len(prompt) <= self._room_beside(target)
            yield Window(prompt, target) if fits else self._around_answer(example, target)

    def _around_answer(self, example: Example, target: np.ndarray) -> Window | None:
        spans, room = _token_spans(self.encoder, example.context), self._room_beside(target)
        first, beyond = 0, 1  # The tokens that must stay. What a context does not answer, no part of it does.
        if answer := _find_answer(example):
            assert answer.start is not None
            first = int(np.searchsorted(spans[:, 1], answer.start, side="right"))
            beyond = int(np.searchsorted(spans[:, 0], answer.start + len(answer.text)))
        elif example.answers:  # Any part of the context may be what it rests on.
            beyond = len(spans)
        # The answer is as far through the window as through the context, so that the model learns no fixed place.
        share_before = min(max(first / max(len(spans), 1), 0.25), 0.75)
        keep = min(room, len(spans))
        while keep >= max(beyond - first, 1):
            start = min(max(first - int(share_before * (keep - (beyond - first))), 0), len(spans) - keep)
            end = spans[start + keep - 1, 1] if start + keep < len(spans) else None
            kept = example.context[spans[start, 0] if start else 0 : end]
            prompt = self._prompt(replace(example, context=kept))
            if len(prompt) <= room:
                return Window(prompt, target, len(example.context) - len(kept))
            keep -= math.ceil((len(prompt) - room) / self.template.count("{context}"))
        return None


class CuttingEnds(_Truncating):
    """Cuts the end off a long context, wherever its answer is. Only runs with the old defaults use it."""

    def _windows(self, examples: Sequence[Example], targets: list[np.ndarray]) -> Iterator[Window]:
        for example, target, (prompt, cut) in zip(examples, targets, self._capped_prompts(examples), strict=True):
            while (excess := len(prompt) - self._room_beside(target)) > 0:
                cut = self._cut_further(example, cut, excess)
                prompt = self._prompt(example, cut)
            yield Window(prompt, target, cut)

    def _cut_further(self, example: Example, cut: int, excess: int) -> int:
        kept = example.context[: len(example.context) - cut]
        ends = _token_spans(self.encoder, kept)[:, 1]
        keep = len(ends) - math.ceil(excess / self.template.count("{context}"))
        if keep < 1:
            raise InputError(
                f"Question {example.id}, with the template and its answer, leaves no room for its context in "
                f"--max_seq_length {self.max_length}. Raise that, or shorten them."
            )
        return len(example.context) - min(int(ends[keep - 1]), len(kept) - 1)


def _find_answer(example: Example) -> Span | None:
    """Finds an answer in the context, if need be in another case."""
    if not example.answers or example.answers[0].text.lower() in ("yes", "no"):  # Those words are there by chance.
        return None
    if example.target:
        return example.target
    found = re.search(rf"(?<!\w){re.escape(example.answers[0].text)}(?!\w)", example.context, re.IGNORECASE)
    return Span(found[0], found.start()) if found else None


@lru_cache(maxsize=4)  # A context's questions come together.
def _token_spans(encoder: TextEncoder, text: str) -> np.ndarray:
    ((_, spans),) = encoder.ids_and_spans([text])
    return spans
