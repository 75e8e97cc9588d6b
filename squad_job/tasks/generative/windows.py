"""Turns examples into prompts and targets, cuts contexts that do not fit, and warns of what was lost."""

import logging
import math
import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from squad_job.config.groups import TaskSettings
from squad_job.data.chat import PLAIN_TEXT, Wrapping
from squad_job.data.examples import Example, Span
from squad_job.data.prompts import PROMPT_ROW, UNWRITABLE_ROW, Prompts
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import percentile_99
from squad_job.errors import InputError, clipped

log = logging.getLogger(__name__)
NO_ANSWER = "unanswerable"  # the word that FLAN models know for it
_FIELDS = {"question", "context"}
_MOST_CHARACTERS_A_TOKEN = 32  # so that a whole book is not tokenized for each of its questions
_SLACK, _STEP = 8, 32  # Parts that are tokenized apart may have a few tokens fewer than their prompt.
_MOST_NAMED = 10  # in a warning


def require_sound_template(template: str) -> None:
    advice = "Use {question} and {context}, and double any other brace."
    try:
        fields = [(name, spec or conversion) for _, name, spec, conversion in string.Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"--prompt_template cannot be read ({error}). {advice}") from None
    for name, formatting in fields:
        if name is not None and (name not in _FIELDS or formatting):
            raise InputError(
                f"--prompt_template has the unknown field {{{name}{':…' if formatting else ''}}}. {advice}"
            )
    if missing := _FIELDS - {name for name, _ in fields}:
        raise InputError(f"--prompt_template lacks {{{min(missing)}}}. {advice}")


def prompt_of(template: str, example: Example, cut: int = 0) -> str:
    """Fills in the template, without the context's last `cut` characters."""
    return template.format(question=example.question.strip(), context=example.context[: len(example.context) - cut])


class Window(NamedTuple):
    prompt: np.ndarray
    target: np.ndarray
    cut: int = 0


@dataclass(frozen=True)
class PromptWindowing:
    """Makes prompts with whole contexts, and refuses one that is longer than `max_length`."""

    encoder: TextEncoder
    template: str
    max_length: int  # of a prompt
    end_id: int
    shared_positions: int | None  # of a decoder-only model, whose answer continues its prompt
    wrapping: Wrapping = PLAIN_TEXT
    decode: Callable[[list[int]], str] = field(kw_only=True)  # as for a generated answer
    limit_advice: str = field(default="", kw_only=True)  # where `max_length` comes from, and what to do about it
    windows_class: ClassVar[Any] = Prompts

    @property
    def identity(self) -> list[object]:
        sizes = [self.max_length, self.end_id, self.shared_positions]
        return [type(self).__name__, self.encoder.digest, self.template, *sizes, *astuple(self.wrapping)]

    def wrap(self, arrays: dict[str, np.ndarray]) -> Prompts:
        return Prompts(**arrays)

    def make(self, examples: Sequence[Example]) -> Prompts:
        targets = self._targets(examples)
        pieces, rows, left_out, first = [np.zeros(0, np.int32)], [], [], 0
        for number, window in enumerate(self._windows(examples, targets)):
            if window is None:
                left_out.append(number)
                continue
            pieces += [window.prompt, window.target]
            rows.append((first, len(window.prompt), len(window.target), window.cut))
            first += len(window.prompt) + len(window.target)
        unwritable = np.array([*self._unwritable(examples, targets)], UNWRITABLE_ROW)
        return Prompts(np.concatenate(pieces), np.array(rows, PROMPT_ROW), unwritable, np.array(left_out, np.int32))

    def _windows(self, examples: Sequence[Example], targets: list[np.ndarray]) -> Iterator[Window | None]:
        longest = max(examples, key=lambda example: len(example.context))
        if len(examples) > 1 and len(longest.context) > self.max_length:  # Refuse it before all the rest is tokenized.
            self._require_fits(longest, self._prompt(longest))
        prompts = self.wrapping.ids(self.encoder, [prompt_of(self.template, example) for example in examples])
        for example, prompt, target in zip(examples, prompts, targets, strict=True):
            self._require_fits(example, prompt)
            # Here a target only gives the validation loss, so it may end where the model's positions do.
            yield Window(prompt, target[: self.shared_positions - len(prompt)] if self.shared_positions else target)

    def _require_fits(self, example: Example, prompt: np.ndarray) -> None:
        if len(prompt) > self.max_length:
            raise InputError(
                f"Question {example.id} and its context make a prompt of {len(prompt)} tokens, past the limit of "
                f"{self.max_length}. {self.limit_advice}"
            )

    def _prompt(self, example: Example, cut: int = 0) -> np.ndarray:
        (prompt,) = self.wrapping.ids(self.encoder, [prompt_of(self.template, example, cut)])
        return prompt

    def _targets(self, examples: Sequence[Example]) -> list[np.ndarray]:
        space = self.wrapping.space_after(self.template) if self.shared_positions else ""
        answers = self.encoder.ids([space + _answer_of(example) for example in examples])
        return [
            np.append(answer, self.end_id).astype(np.int32) if example.labelled else answer[:0]
            for example, answer in zip(examples, answers, strict=True)
        ]

    def _unwritable(self, examples: Sequence[Example], targets: list[np.ndarray]) -> Iterator[tuple[int, str]]:
        """Finds the answers that change when encoded and decoded, apart from whitespace, which scores ignore."""
        for number, (example, target) in enumerate(zip(examples, targets, strict=True)):
            if example.labelled and self.decode(target[:-1].tolist()).split() != _answer_of(example).split():
                yield number, clipped(_answer_of(example))


def _answer_of(example: Example) -> str:
    return example.answers[0].text if example.answers else NO_ANSWER


class KeepingAnswers(PromptWindowing):
    """Keeps the part of a long context that holds the answer, and leaves out a question for which none does."""

    def needed_length(self, examples: Sequence[Example], answer_room: int | None) -> int:
        """Estimates the length, up to `max_length`, that fits 99% of prompts, and all whose answer is not a span.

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
        needed = percentile_99(lengths.tolist())
        for example, length in zip(examples, lengths.tolist(), strict=True):
            if needed < length <= self.max_length + _SLACK and example.answers and not _find_answer(example):
                needed = length
        return min(math.ceil(needed / _STEP) * _STEP, self.max_length)

    def _windows(self, examples: Sequence[Example], targets: list[np.ndarray]) -> Iterator[Window | None]:
        cuts = [max(len(example.context) - _MOST_CHARACTERS_A_TOKEN * self.max_length, 0) for example in examples]
        texts = [prompt_of(self.template, example, cut) for example, cut in zip(examples, cuts, strict=True)]
        return map(self._cut_to_fit, examples, map(Window, self.wrapping.ids(self.encoder, texts), targets, cuts))

    def _prompt_limit(self, target: np.ndarray) -> int:
        return min(self.max_length, self.shared_positions - len(target)) if self.shared_positions else self.max_length

    def _cut_to_fit(self, example: Example, window: Window) -> Window | None:
        """Returns the window if it is whole and fits, or else one that is cut around the answer, if that can fit."""
        target, room = window.target, self._prompt_limit(window.target)
        if not window.cut and len(window.prompt) <= room:
            return window
        spans = _token_spans(self.encoder, example.context)
        first, beyond = 0, 1  # The tokens that must stay. For an unanswerable question, any part will do.
        if answer := _find_answer(example):
            assert answer.start is not None
            first = int(np.searchsorted(spans[:, 1], answer.start, side="right"))
            beyond = int(np.searchsorted(spans[:, 0], answer.start + len(answer.text)))
        elif example.answers:  # The answer is not in the context, and may depend on any part of it.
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


class CuttingEnds(KeepingAnswers):
    """Cuts the end off a long context instead, wherever its answer is. Only runs with the old defaults use it."""

    def _cut_to_fit(self, example: Example, window: Window) -> Window:
        while (excess := len(window.prompt) - self._prompt_limit(window.target)) > 0:
            kept = example.context[: len(example.context) - window.cut]
            ends = _token_spans(self.encoder, kept)[:, 1]
            keep = len(ends) - math.ceil(excess / self.template.count("{context}"))
            if keep < 1:
                raise InputError(
                    f"Question {example.id}, with the template and its answer, leaves no room for its context in "
                    f"--max_seq_length {self.max_length}. Raise that, or shorten them."
                )
            cut = len(example.context) - min(int(ends[keep - 1]), len(kept) - 1)
            window = Window(self._prompt(example, cut), window.target, cut)
        return window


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


def prompt_warnings(
    windows: Prompts, settings: TaskSettings, unknown_id: int | None, train: Sequence[Example] = ()
) -> Iterator[str]:
    """Yields warnings about a set. For `train`, they give ids and quote no text, as they go on the model card."""

    def ids(numbers: np.ndarray) -> str:
        return "ids " + _listed([clipped(train[number].id) for number in numbers])

    questions, window = len(windows) + len(windows.left_out), f"--max_seq_length {settings.max_seq_length}"
    if cut := np.count_nonzero(windows.rows["cut"]):
        yield f"{cut} of {questions} had their context cut to fit {window}."
    if count := len(windows.left_out):
        yield (
            f"{count} of {questions} are left out ({ids(windows.left_out)}): they do not fit {window}, and no part "
            "of their context that does is known to hold the answer. Raise it, or shorten those contexts."
        )
    if count := len(windows.unwritable):
        names = _listed(windows.unwritable["text"].tolist())
        if train:
            log.warning("The model cannot generate the training answers %s", names)
            names = ids(windows.unwritable["example"])
        yield (
            f"{count} of {questions} have an answer that the model cannot generate, as its tokenizer loses or changes "
            f"characters ({names}). Choose a model whose tokenizer has them, such as mT5 or Qwen, or an extractive "
            "model."
        )
    if (long := np.count_nonzero(windows.rows["target_length"] > settings.max_new_tokens)) > 0.01 * len(windows):
        yield f"{long} have an answer that is longer than --max_new_tokens {settings.max_new_tokens}. Raise it."
    unknown = 0 if unknown_id is None else np.count_nonzero(windows.tokens == unknown_id)
    if unknown > 0.02 * len(windows.tokens):
        share = unknown / len(windows.tokens)
        yield f"{share:.0%} of the tokens are unknown to the model. Choose one for this script, such as mT5."


def _listed(texts: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    more = len(distinct) - _MOST_NAMED
    return ", ".join(map(repr, distinct[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")
