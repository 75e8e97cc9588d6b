"""Turns a message into a prompt: as it stands, or as the user's turn in a model's chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError, first_line

_PROBE = 'Who\'s <there>?\n\n"É" & I'  # A template that escapes or rewrites its messages changes this.
# A template that shows today's date would give a resumed run other prompts. Llama 3's falls back on this one.
_VARIABLES = {"strftime_now": date(2024, 7, 26).strftime, "enable_thinking": False}
# The tags that open a block of reasoning, each with the one that closes it.
_REASONING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}


@dataclass(frozen=True)
class PlainText:
    def prompt(self, message: str) -> str:
        return message

    def ids(self, encoder: TextEncoder, messages: Sequence[str]) -> Iterator[np.ndarray]:
        return encoder.ids(messages, special_tokens=True)

    def space_after(self, message: str) -> str:
        """Returns any space to put before the answer. A byte-level tokenizer joins it to the answer's first word."""
        return "" if message[-1].isspace() else " "


@dataclass(frozen=True)
class Chat:
    """Holds the text that a chat template puts around a user's only message, up to where the reply begins."""

    before: str
    after: str
    closing: str = ""  # ends a block of reasoning that `after` leaves open, so that the reply is the answer itself

    @classmethod
    def of(cls, tokenizer: Any) -> "Chat":
        """Renders the tokenizer's template around a test message. transformers does so in Jinja's sandbox."""
        turn, name = [{"role": "user", "content": _PROBE}], tokenizer.name_or_path
        fix = "Fix it, or give --tokenizer_name a copy of the tokenizer with another template or none."
        try:
            text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True, **_VARIABLES)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"The chat template of {name} does not render ({first_line(error)}). {fix}") from None
        if text.count(_PROBE) != 1:
            raise InputError(f"The chat template of {name} does not show the user's message once, unchanged. {fix}")
        before, after = text.split(_PROBE)
        return cls(before, after, _closing_of(after))

    def prompt(self, message: str) -> str:
        return self.before + message.strip() + self.after + self.closing

    def ids(self, encoder: TextEncoder, messages: Sequence[str]) -> Iterator[np.ndarray]:
        """Tokenizes the prompts. A special token's name is that token in the template, but plain text in a message."""
        before, after = encoder.marked_up_ids([self.before, self.after + self.closing])
        for message, ids in zip(messages, encoder.marked_up_ids([*map(self.prompt, messages)]), strict=True):
            is_plain = not encoder.names_a_special_token(message)
            yield ids if is_plain else np.concatenate([before, *encoder.ids([message.strip()]), after])

    def space_after(self, message: str) -> str:
        return ""


Wrapping = PlainText | Chat
PLAIN_TEXT = PlainText()


def end_of_turn(tokenizer: Any) -> int | None:
    """Finds the added token that the chat template puts right after a reply, if there is one."""
    turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": _PROBE}]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, **_VARIABLES)
    except Exception:  # There is no template, or it takes no reply.
        return None
    following = tokenizer.encode(text.partition(_PROBE)[2].strip(), add_special_tokens=False)
    return following[0] if following and following[0] in tokenizer.added_tokens_decoder else None


def _closing_of(generation_prompt: str) -> str:
    """Returns the text that closes an open block, with the line breaks that Qwen3 has when its thinking is off."""
    for opening, closing in _REASONING_TAGS.items():
        _, is_opened, inside = generation_prompt.rpartition(opening)
        if is_opened and closing not in inside:
            return f"\n{closing}\n\n" if inside else closing
    return ""
