"""The windows that every contender trains on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from squad_job.config import Config
from squad_job.config.paths import cache_dir_of
from squad_job.data.cache import WindowCache
from squad_job.data.examples import digest_of
from squad_job.data.selection import select_examples
from squad_job.data.tokens import TextEncoder
from squad_job.data.windows import Windows
from squad_job.model.files.finding import ModelFiles
from squad_job.runtime.files import read_json, write_json
from squad_job.tasks.extractive.windows import SpanWindowing

_GROUPED_TOGETHER = 50  # batches, as in transformers' LengthGroupedSampler


def window_cache(config: Config) -> WindowCache:
    tokenizer = ModelFiles.find(config.model_name_or_path).tokenizer()
    return WindowCache([cache_dir_of(config)], SpanWindowing(TextEncoder(tokenizer), config))


def prepare_windows(config: Config) -> tuple[str, Windows]:
    """The training windows, with the key under which a contender's process finds them."""
    cache = window_cache(config)
    examples = select_examples(config, training=True).train
    key = cache.prepare(examples, digest_of(examples))
    return key, cache.open(key)


@dataclass(frozen=True)
class Turn:
    """One set of windows as [steps, batch size], in two orders."""

    grouped: np.ndarray
    shuffled: np.ndarray


def make_turns(lengths: np.ndarray, *, batch_size: int, steps: int, rounds: int) -> list[Turn]:
    """Takes batches evenly from a sorted stretch of an epoch, so grouping pads as little as it does in a real run."""
    random = np.random.RandomState(0)
    stretch = random.choice(len(lengths), max(_GROUPED_TOGETHER, steps * rounds) * batch_size)
    batches = stretch[np.argsort(-lengths[stretch], kind="stable")].reshape(-1, batch_size)
    taken = batches[((np.arange(steps * rounds) + 0.5) / (steps * rounds) * len(batches)).astype(int)]
    by_step = taken.reshape(steps, rounds, batch_size)
    by_step[1::2] = by_step[1::2, ::-1]  # Dealt back and forth, so that the rounds have about equal tokens.
    return [Turn(own, random.permutation(own.ravel()).reshape(own.shape)) for own in by_step.swapaxes(0, 1)]


def write_sample(source: str, target: Path, questions: int) -> int:
    """Copies paragraphs from all over a SQuAD file, with about this many questions. Returns how many they have."""
    paragraphs = [part for article in read_json(Path(source))["data"] for part in article["paragraphs"]]
    taken = paragraphs[:: max(sum(len(part["qas"]) for part in paragraphs) // questions, 1)]
    write_json(target, {"data": [{"title": "sample", "paragraphs": taken}]})
    return sum(len(part["qas"]) for part in taken)


def padded_inputs(windows: Windows, chosen: np.ndarray, width: int) -> dict[str, np.ndarray]:
    ids, types, mask = np.zeros((3, len(chosen), width), np.int32)
    for row, (index, length) in enumerate(zip(chosen, windows.lengths[chosen], strict=True)):
        ids[row, :length], types[row, :length] = windows.ids_and_types(index)
        mask[row, :length] = 1
    return {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
