"""What a file of questions holds, as the reader sees it. Needs no TensorFlow."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from squad_job.config import Config, inherit
from squad_job.data.examples import Example
from squad_job.data.formats.rows import listed
from squad_job.data.reader import Reading
from squad_job.errors import InputError
from squad_job.evaluation.languages import language_hint

log = logging.getLogger(__name__)


def summarise(reading: Reading, config: Config, *, with_model: bool) -> dict[str, Any]:
    examples = reading.examples
    if reading.unused_columns and not any(example.labelled for example in examples):
        log.info("No answers were found. If one of %s has them, pass --answer_column", listed(reading.unused_columns))
    if hint := language_hint(examples, config.language):
        log.warning("%s", hint)
    return {
        "format": reading.format,
        "questions": len(examples),
        "contexts": len({example.context for example in examples}),
        "unanswerable": sum(example.unanswerable for example in examples),
        "unlabelled": sum(not example.labelled for example in examples),
        "repaired": len(reading.repaired),
        "dropped": len(reading.dropped),
    } | (_window_counts(examples, config) if with_model else {})


def _window_counts(examples: Sequence[Example], config: Config) -> dict[str, Any]:
    os.environ["USE_TF"] = "0"  # Only the tokenizer is needed.
    from squad_job.data.tokens import TextEncoder
    from squad_job.data.windows import WindowSettings, long_answer_warning, make_windows
    from squad_job.model.families import GENERATIVE
    from squad_job.model.source import ModelSource
    from squad_job.training.outputs import record_of

    source = ModelSource.find(config.model_name_or_path, config.model_revision)
    config = inherit(config, record_of(source).get("settings", {}))
    if source.config().model_type in GENERATIVE:
        raise InputError(f"{source.name} writes its answers, so it has no overlapping windows to count. Drop --model.")
    tokenizer = (ModelSource(config.tokenizer_name) if config.tokenizer_name else source).tokenizer()
    windows = make_windows(examples, TextEncoder(tokenizer), WindowSettings.of(config))
    if warning := long_answer_warning(windows, config.max_answer_length):
        log.warning("%s", warning)
    unfit = windows.answers_in_no_window
    return {
        "windows": len(windows),
        "tokens": int(windows.lengths.sum()),
        "most_windows_of_a_question": int(np.bincount(windows.rows["example"]).max()),
        "answers_in_no_window": len(unfit),
        "answers_in_no_window_ids": [examples[number].id for number in unfit[:20]],
    }
