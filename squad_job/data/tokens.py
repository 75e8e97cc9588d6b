"""Turns text into token ids and character spans, and finds the special tokens around a question and its context."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import regex
from tokenizers import Tokenizer

from squad_job.data.rows.offset_units import code_points
from squad_job.errors import InputError
from squad_job.runtime import watchdog
from squad_job.runtime.files import fingerprint

# The tokenizer's results take about 100 bytes a character, so long documents go a few at a time.
_CHARACTERS_AT_ONCE, _CHUNKS_AHEAD = 500_000, 2
# Checkpoints hold a hash of its ids, so it can never change.
_PROBE = " Über  the CAFÉ's 3.5 km-long\troad, 北京市 unbelievably…"
_SURROGATE = re.compile("[\ud800-\udfff]")
_VISIBLE = regex.compile(r"[^\s\p{Other}\ufffd]")
_OF_A_WORD = regex.compile(r"[\p{Letter}\p{Mark}\p{Number}]+")
_IS_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])


@dataclass(frozen=True)
class Frame:
    """Holds the special tokens of `before + question + between + context + after`, and each part's token type."""

    before: list[int]
    between: list[int]
    after: list[int]
    types: list[int]
    pad_id: int

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def context_position(self, question_length: int) -> int:
        return len(self.before) + question_length + len(self.between)


class TextEncoder:
    """Wraps a private copy of a fast tokenizer that never truncates, pads or reads text as special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        # Some tokenizer.json files, such as MiniLM's, have truncation built in.
        definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._backend = Tokenizer.from_str(json.dumps(definition))
        self._backend.encode_special_tokens = True
        self._tokenizer = tokenizer
        self.digest = fingerprint(definition)

    def ids(self, texts: Sequence[str], *, special_tokens: bool = False) -> Iterator[np.ndarray]:
        encodings = self._encode(texts, self._backend.encode_batch_fast, special_tokens)  # with no offsets
        return (np.array(encoding.ids, np.int32) for encoding in encodings)

    def marked_up_ids(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Tokenizes text from a chat template, in which a special token's name stands for that token."""
        encodings = self._encode(texts, self._with_special_tokens.encode_batch_fast, False)
        return (np.array(encoding.ids, np.int32) for encoding in encodings)

    def names_a_special_token(self, text: str) -> bool:
        return any(name in text for name in self._special_names)

    @cached_property
    def _with_special_tokens(self) -> Tokenizer:
        return Tokenizer.from_str(self._backend.to_str())

    @cached_property
    def _special_names(self) -> list[str]:
        return [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]

    @cached_property
    def behaviour(self) -> str:
        """Hashes the vocabulary and a test sentence's ids. Unlike `digest`, it ignores the library's version."""
        return fingerprint([self._backend.get_vocab(), self._backend.encode(_PROBE, _PROBE).ids])

    def ids_and_spans(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each text's ids [tokens], and character spans [tokens, 2] with all its letters and no outer spaces."""
        for text, encoding in zip(texts, self._encode(texts, self._backend.encode_batch, False), strict=True):
            is_space = _is_space(text)
            spans = _without_whitespace(_offsets_of(encoding), is_space)
            if any(_VISIBLE.match(text, place) for place in _uncovered(spans, is_space).tolist()):
                (untrimmed,) = self._encode([text], self._untrimmed.encode_batch, False)
                spans = _with_lost_letters(_without_whitespace(_offsets_of(untrimmed), is_space), text, is_space)
            yield np.array(encoding.ids, np.int32), spans

    @cached_property
    def _untrimmed(self) -> Tokenizer:
        """Returns a copy of the tokenizer with no post-processor.

        That takes a character off a token's span for each space in the token, even where the tokenizer itself added
        the space, as RobBERT's does before each word.
        """
        untrimmed = Tokenizer.from_str(json.dumps(json.loads(self._backend.to_str()) | {"post_processor": None}))
        untrimmed.encode_special_tokens = True
        return untrimmed

    def _encode(self, texts: Sequence[str], encode: Callable[..., list[Any]], special_tokens: bool) -> Iterator[Any]:
        """Yields each text's encoding. The tokenizer releases the GIL, so a thread keeps it a few chunks ahead."""
        if sum(map(len, texts)) < _CHARACTERS_AT_ONCE:  # One chunk, which is not worth a thread.
            yield from (each for chunk in _chunks(texts) for each in encode(chunk, add_special_tokens=special_tokens))
            return
        with ThreadPoolExecutor(1, "tokenizer") as thread:
            futures = (thread.submit(encode, chunk, add_special_tokens=special_tokens) for chunk in _chunks(texts))
            ahead = deque(islice(futures, _CHUNKS_AHEAD))
            while ahead:
                ahead.extend(islice(futures, 1))
                yield from ahead.popleft().result()
                watchdog.progress()

    @cached_property
    def frame(self) -> Frame:
        tokenizer, pair = self._tokenizer, self._backend.encode("a", "b")
        question, context = ([i for i, part in enumerate(pair.sequence_ids) if part == n] for n in (0, 1))
        if not (question and context and 0 < question[0] < context[0] and pair.ids[0] == tokenizer.cls_token_id):
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} does not put a CLS token first, where 'no answer' is "
                "scored. Choose an encoder such as BERT, RoBERTa or ALBERT."
            )
        uses_types = "token_type_ids" in tokenizer.model_input_names
        firsts = (0, question[0], question[-1] + 1, context[0], len(pair.ids) - 1)
        return Frame(
            before=pair.ids[: question[0]],
            between=pair.ids[question[-1] + 1 : context[0]],
            after=pair.ids[context[-1] + 1 :],
            types=[pair.type_ids[first] if uses_types else 0 for first in firsts],
            pad_id=tokenizer.pad_token_id or 0,
        )


def _chunks(texts: Sequence[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    characters = 0
    for count, text in enumerate(texts, 1):
        chunk.append(_SURROGATE.sub("\ufffd", text))
        characters += len(text)
        if characters >= _CHARACTERS_AT_ONCE or count == len(texts):
            yield chunk
            chunk, characters = [], 0


def _offsets_of(encoding: Any) -> np.ndarray:  # [tokens, 2]
    return np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)


def _is_space(text: str) -> np.ndarray:  # [characters]
    return _IS_SPACE[np.minimum(code_points(text), len(_IS_SPACE) - 1)]


def _uncovered(spans: np.ndarray, is_space: np.ndarray) -> np.ndarray:
    """Returns the places of the characters, other than spaces, that are in no token's span."""
    opened, closed = (np.bincount(edges, minlength=len(is_space) + 1) for edges in spans.T)
    return np.flatnonzero((np.cumsum(opened - closed)[:-1] == 0) & ~is_space)


def _with_lost_letters(spans: np.ndarray, text: str, is_space: np.ndarray) -> np.ndarray:
    """Gives the letters, marks and digits that are in no span to the token just before them, or else just after.

    A normalizer leaves out the accent that it strips or composes, and BPE a character that it does not know.
    """
    lost = _uncovered(spans, is_space)
    stretches = np.split(lost, np.flatnonzero(np.diff(lost) > 1) + 1) if len(lost) else []
    runs = [run.span() for each in stretches for run in _OF_A_WORD.finditer(text, each[0], each[-1] + 1)]
    ends = {end for start, end in spans.tolist() if start < end}
    new_ends, new_starts = dict(runs), {end: start for start, end in runs if start not in ends}
    fixed = [
        (new_starts.get(start, start), new_ends.get(end, end)) if start < end else (start, end)
        for start, end in spans.tolist()
    ]
    return np.array(fixed, np.int32).reshape(-1, 2)


def _without_whitespace(spans: np.ndarray, is_space: np.ndarray) -> np.ndarray:
    """Trims the spaces that SentencePiece and byte-level spans include. A token of spaces alone becomes empty."""
    starts, ends = spans.T
    if (starts < ends).all() and not (is_space[starts] | is_space[ends - 1]).any():  # as with WordPiece
        return spans
    non_spaces = np.flatnonzero(~is_space)
    first, beyond = np.searchsorted(non_spaces, spans.T)
    filled = first < beyond
    trimmed = np.repeat(spans[:, :1], 2, axis=1)
    trimmed[filled, 0] = non_spaces[first[filled]]
    trimmed[filled, 1] = non_spaces[beyond[filled] - 1] + 1
    return trimmed
