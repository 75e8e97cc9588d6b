"""Turns examples into tokenized prompts and target answers."""

import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.prompts.batches import PROMPT_ROW, UNWRITABLE_ROW, Prompts
from squad_job.data.prompts.chat import PLAIN_TEXT, Wrapping
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError, clipped

NO_ANSWER = "unanswerable"  # the word that FLAN models know for it
_FIELDS = {"question", "context"}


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
    arrays = ("tokens", "rows", "unwritable", "left_out")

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
        """Finds the answers that do not come back from their own tokens. Scores ignore the kind of whitespace."""
        for number, (example, target) in enumerate(zip(examples, targets, strict=True)):
            if example.labelled and self.decode(target[:-1].tolist()).split() != _answer_of(example).split():
                yield number, clipped(_answer_of(example))


def _answer_of(example: Example) -> str:
    return example.answers[0].text if example.answers else NO_ANSWER
