"""Turns examples into prompts and the answers to write after them."""

import string
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.prompts.chat import PLAIN_TEXT, Wrapping
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError

NO_ANSWER = "unanswerable"  # the word that FLAN models know for it
# `first` points into Prompts.tokens, where the target follows its prompt. `cut` counts the context's lost characters.
PROMPT_ROW = np.dtype(
    [("first", np.int64), ("prompt_length", np.int32), ("target_length", np.int32), ("cut", np.int32)]
)
_FIELDS = {"question", "context"}
_MOST_CHARACTERS_A_TOKEN = 32  # so that a whole book is not tokenized for each of its questions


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


def prompt_of(template: str, example: Example, cut: int) -> str:
    return template.format(question=example.question.strip(), context=example.context[: len(example.context) - cut])


@dataclass(frozen=True)
class Prompts:
    """One window for each example. A question that nobody has answered has no target."""

    tokens: np.ndarray
    rows: np.ndarray  # [examples] of PROMPT_ROW

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.rows["prompt_length"] + self.rows["target_length"])

    def loss_terms(self, chosen: np.ndarray) -> int:
        return int(self.rows["target_length"][chosen].sum())

    def prompt_and_target(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        first, prompt_length, target_length, _ = self.rows[index].item()
        both = self.tokens[first : first + prompt_length + target_length]
        return both[:prompt_length], both[prompt_length:]


@dataclass(frozen=True)
class PromptWindowing:
    encoder: TextEncoder
    template: str
    max_length: int  # of a prompt
    end_id: int
    shared_positions: int | None  # of a decoder-only model, whose answer continues its prompt
    wrapping: Wrapping = PLAIN_TEXT
    arrays = ("tokens", "rows")

    @property
    def identity(self) -> list[object]:
        sizes = [self.max_length, self.end_id, self.shared_positions]
        return [self.encoder.digest, self.template, *sizes, *astuple(self.wrapping)]

    def wrap(self, arrays: dict[str, np.ndarray]) -> Prompts:
        return Prompts(**arrays)

    def make(self, examples: Sequence[Example]) -> Prompts:
        cuts = [max(len(example.context) - _MOST_CHARACTERS_A_TOKEN * self.max_length, 0) for example in examples]
        texts = [prompt_of(self.template, example, cut) for example, cut in zip(examples, cuts, strict=True)]
        prompts, answers = self.wrapping.ids(self.encoder, texts), self.encoder.ids([*map(self._answer, examples)])
        pieces, rows, first = [], [], 0
        for example, cut, prompt, answer in zip(examples, cuts, prompts, answers, strict=True):
            target = np.append(answer, self.end_id).astype(np.int32) if example.labelled else answer[:0]
            room = (
                min(self.max_length, self.shared_positions - len(target)) if self.shared_positions else self.max_length
            )
            while len(prompt) > room:
                cut = self._cut_further(example, cut, len(prompt) - room)
                (prompt,) = self.wrapping.ids(self.encoder, [prompt_of(self.template, example, cut)])
            pieces += [prompt, target]
            rows.append((first, len(prompt), len(target), cut))
            first += len(prompt) + len(target)
        return Prompts(np.concatenate(pieces), np.array(rows, PROMPT_ROW))

    def _answer(self, example: Example) -> str:
        space = self.wrapping.space_after(self.template) if self.shared_positions else ""
        return space + (example.answers[0].text if example.answers else NO_ANSWER)

    def _cut_further(self, example: Example, cut: int, excess: int) -> int:
        kept = example.context[: len(example.context) - cut]
        ends = _token_ends(self.encoder, kept)
        keep = len(ends) - -(-excess // self.template.count("{context}"))
        if keep < 1:
            raise InputError(
                f"Question {example.id}, with the template and its answer, leaves no room for its context in "
                f"--max_seq_length {self.max_length}. Raise that, or shorten them."
            )
        return len(example.context) - min(int(ends[keep - 1]), len(kept) - 1)


@lru_cache(maxsize=4)  # A context's questions come together.
def _token_ends(encoder: TextEncoder, text: str) -> np.ndarray:
    ((_, spans),) = encoder.ids_and_spans([text])
    return spans[:, 1]
