"""Warns of answers that a model cannot learn or generate. Each warning continues "Among the questions, "."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from squad_job.config.groups import TaskSettings
from squad_job.data.examples import Example
from squad_job.data.prompts.batches import Prompts
from squad_job.errors import clipped

log = logging.getLogger(__name__)

_MOST_NAMED = 10


def scoring_warnings(windows: Prompts, settings: TaskSettings, unknown_id: int | None) -> Iterator[str]:
    if cut := np.count_nonzero(windows.rows["cut"]):
        yield f"{cut} of {len(windows)} had their context cut to fit --max_seq_length {settings.max_seq_length}."
    if len(windows.unwritable):
        yield _unwritable(windows, _listed(windows.unwritable["text"].tolist()))
    yield from _token_warnings(windows, settings, unknown_id)


def training_warnings(
    examples: Sequence[Example], windows: Prompts, settings: TaskSettings, unknown_id: int | None
) -> Iterator[str]:
    """Yields warnings about a training set. They go on the model card, so they give ids and no training text."""

    def ids(numbers: np.ndarray) -> str:
        return "ids " + _listed([clipped(examples[number].id) for number in numbers])

    window = f"--max_seq_length {settings.max_seq_length}"
    if cut := np.count_nonzero(windows.rows["cut"]):
        yield f"{cut} of {len(examples)} had their context cut to fit {window}."
    if count := len(windows.left_out):
        yield (
            f"{count} of {len(examples)} are left out ({ids(windows.left_out)}): they do not fit {window}, and no part "
            "of their context that does is known to hold the answer. Raise it, or shorten those contexts."
        )
    if len(windows.unwritable):
        log.warning("The tokenizer cannot write the training answers %s", _listed(windows.unwritable["text"].tolist()))
        yield _unwritable(windows, ids(windows.unwritable["example"]))
    yield from _token_warnings(windows, settings, unknown_id)


def _unwritable(windows: Prompts, names: str) -> str:
    return (
        f"{len(windows.unwritable)} of {len(windows) + len(windows.left_out)} have an answer that the model cannot "
        f"write, as its tokenizer loses or changes characters ({names}). Choose a model whose tokenizer has them, "
        "such as mT5 or Qwen, or an extractive model."
    )


def _token_warnings(windows: Prompts, settings: TaskSettings, unknown_id: int | None) -> Iterator[str]:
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
