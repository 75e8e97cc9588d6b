"""Does the work of the `inspect` command, which needs no TensorFlow."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from squad_job.config import Config
from squad_job.config.given import is_on
from squad_job.config.roles import inherit
from squad_job.data.examples import Example, dump_lines
from squad_job.data.reading.reader import Labels, ReadOptions, read_file
from squad_job.data.rows.names import listed
from squad_job.data.tokens import TextEncoder
from squad_job.errors import count_of
from squad_job.evaluation.languages import language_hint
from squad_job.model.files.finding import ModelFiles
from squad_job.model.model_types import GENERATIVE

log = logging.getLogger(__name__)


def inspect_file(config: Config, flags: dict[str, Any]) -> dict[str, Any] | None:
    """Counts what the reader finds in a file, and with --model its windows. With --dump, it prints the questions."""
    model = _find_model(config) if "model_name_or_path" in flags else None
    generates = model and model.config().model_type in GENERATIVE
    reading = read_file(
        flags["file"], ReadOptions.uncached(config, Labels.GENERATIVE if generates else Labels.TRAINING)
    )
    examples = reading.examples
    if unlabelled := sum(not example.labelled for example in examples):
        advice = f". If one of {listed(reading.unused_columns)} has them, pass --answer_column"
        log.warning(
            "No answers were found for %s%s", count_of(unlabelled, "question"), advice * bool(reading.unused_columns)
        )
    if is_on(flags, "dump"):
        for line in dump_lines(examples):
            print(line)
        return None
    if hint := language_hint(examples, config.language):
        log.warning("%s", hint)
    counts = {
        "format": reading.format,
        "questions": len(examples),
        "contexts": len({example.context for example in examples}),
        "unanswerable": sum(example.unanswerable for example in examples),
        "unlabelled": unlabelled,
        "repaired": len(reading.repaired),
        "dropped": len(reading.dropped),
    }
    if by_model := sum(example.is_model_labelled for example in examples):
        counts["model_labelled"] = by_model
    return counts | (_window_counts(examples, config, model) if model and not generates else {})


def _find_model(config: Config) -> ModelFiles:
    os.environ["USE_TF"] = "0"  # Only its config and its tokenizer are needed.
    return ModelFiles.find(config.model_name_or_path, config.model_revision)


def _window_counts(examples: Sequence[Example], config: Config, files: ModelFiles) -> dict[str, Any]:
    from squad_job.tasks.extractive.windows import long_answer_warning, make_windows

    config = inherit(config, files.record().get("settings", {}))
    tokenizer = (ModelFiles(config.tokenizer_name) if config.tokenizer_name else files).tokenizer()
    windows = make_windows(examples, TextEncoder(tokenizer), config)
    if warning := long_answer_warning(windows.answer_lengths, config.max_answer_length):
        log.warning("%s", warning)
    unfit = windows.answers_in_no_window
    return {
        "windows": len(windows),
        "tokens": int(windows.lengths.sum()),
        "most_windows_of_a_question": int(np.bincount(windows.rows["example"]).max()),
        "answers_in_no_window": len(unfit),
        "answers_in_no_window_ids": [examples[number].id for number in unfit[:20]],
    }
