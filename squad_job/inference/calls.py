"""One call to a `Predictor`, checked. The names are those of transformers' question-answering pipeline."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from squad_job.config import Config
from squad_job.config.declaration import checked
from squad_job.data.examples import Example
from squad_job.data.reading.reader import MOST_CHARACTERS
from squad_job.errors import InputError, clipped
from squad_job.inference.answering import Changes

# Each with its setting and its type.
PARAMETERS: dict[str, tuple[str, type]] = {
    "top_k": ("top_k", Integral),
    "handle_impossible_answer": ("version_2_with_negative", bool),
    "max_answer_len": ("max_answer_length", Integral),
    "max_seq_len": ("max_seq_length", Integral),
    "max_question_len": ("max_query_length", Integral),
    "doc_stride": ("doc_stride", Integral),
    "align_to_words": ("align_to_words", bool),
    "min_confidence": ("min_confidence", Real),
    "span_threshold": ("span_threshold", Real),
}
_NAME_OF_FLAG = {f"--{setting}": name for name, (setting, _) in PARAMETERS.items()}
_EXPECTED = {Integral: "a whole number", Real: "a number", bool: "true or false"}
_DECLARED = {each.name: each for each in fields(Config)}


@dataclass(frozen=True)
class Call:
    examples: list[Example]
    is_list: bool
    changes: Changes

    @classmethod
    def of(cls, inputs: Any, parameters: Mapping[str, Any]) -> "Call":
        """`inputs` has a `question` and a `context`, either of which may be a list. Or it is a list of such pairs."""
        if isinstance(inputs, Mapping):
            question, context = inputs.get("question"), inputs.get("context")
            pairs, is_list = _paired(question, context), _is_list(question) or _is_list(context)
        elif _is_list(inputs):
            pairs, is_list = [_pair(item, f"inputs[{number}]") for number, item in enumerate(inputs)], True
        else:
            raise InputError(f"inputs is {_described(inputs)}, but it must have a question and a context.")
        examples = [Example(str(number), *pair, labelled=False) for number, pair in enumerate(pairs)]
        return cls(examples, is_list, changes_from(parameters))


def changes_from(parameters: Mapping[str, Any]) -> Changes:
    changes = {}
    for name, value in parameters.items():
        if name == "batch_size":  # The pipeline needed it for speed. Batches are made here anyway.
            continue
        if name not in PARAMETERS:
            nearest = difflib.get_close_matches(clipped(name), PARAMETERS, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The parameters are {', '.join(PARAMETERS)}."
            raise InputError(f"Unknown parameter {clipped(name)!r}. {hint}")
        setting, kind = PARAMETERS[name]
        if value is None:
            continue
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise InputError(f"{name} is {_described(value)}, but it must be {_EXPECTED[kind]}.")
        with in_callers_terms():
            changes[setting] = checked(_DECLARED[setting], value)
    return tuple(sorted(changes.items()))


@contextmanager
def in_callers_terms() -> Iterator[None]:
    """The job's messages name flags, where a caller has given parameters."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"--\w+", lambda flag: _NAME_OF_FLAG.get(flag[0], flag[0]), str(error))) from None


def checked_text(value: Any, part: str, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {_described(value)}, but it must be text.")
    if not value or value.isspace():
        raise InputError(f"{name} is empty. Fill it in.")
    if len(value) > MOST_CHARACTERS[part]:
        raise InputError(f"{name} has {len(value):,} characters, past the limit of {MOST_CHARACTERS[part]:,}.")
    return value


def _paired(question: Any, context: Any) -> list[tuple[str, str]]:
    """One question may go with many contexts, and one context with many questions."""
    questions, contexts = _texts(question, "question"), _texts(context, "context")
    if not _is_list(question):
        questions *= len(contexts)
    elif not _is_list(context):
        contexts *= len(questions)
    if len(questions) != len(contexts):
        raise InputError(f"question has {len(questions)} items and context has {len(contexts)}. Give as many of each.")
    return list(zip(questions, contexts, strict=True))


def _texts(value: Any, part: str) -> list[str]:
    if _is_list(value):
        return [checked_text(item, part, f"{part}[{number}]") for number, item in enumerate(value)]
    return [checked_text(value, part, part)]


def _pair(item: Any, name: str) -> tuple[str, str]:
    if not isinstance(item, Mapping):
        raise InputError(f"{name} is {_described(item)}, but it must have a question and a context.")
    question, context = (checked_text(item.get(part), part, f"{name}.{part}") for part in ("question", "context"))
    return question, context


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _described(value: Any) -> str:
    return "missing" if value is None else f"of the type {type(value).__name__}"
