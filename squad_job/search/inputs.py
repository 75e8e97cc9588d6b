"""Carries what a Python caller gave its Trainer over to the trials' processes."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.data.examples import Example, dump_lines
from squad_job.data.reading.reader import Labels, Reading, ReadOptions, read_source
from squad_job.data.selection import with_unique_ids
from squad_job.errors import InputError
from squad_job.runs.overrides import SPARED_FROM_DECAY, UserOverrides, optimizer_config, schedule_of
from squad_job.runtime.files import fingerprint, list_folder, remove_folder, sha256_of, write_text
from squad_job.runtime.plugins import import_extra
from squad_job.search.trial import Search


def with_callers_inputs(
    search: Search, config: Config, overrides: UserOverrides, save_model: Callable[[Path], None] | None
) -> Search:
    """Saves a caller's examples and model as files, for the trials and the best config, and pickles its code."""
    settings, inputs = dict(search.settings), search.folder / "inputs"

    def read(examples: Any) -> Reading:
        return read_source(examples, ReadOptions.of(config, Labels.SCORING))

    def written(examples: list[Example]) -> str:
        text = "\n".join(dump_lines(with_unique_ids(examples)))
        write_text(path := inputs / f"{fingerprint(text)[:16]}.jsonl", text + "\n")
        return str(path)

    if overrides.train_examples is not None:
        # In a file with any answer, a question with none would be unanswerable.
        runs = itertools.groupby(read(overrides.train_examples).examples, key=lambda example: example.labelled)
        settings["train_file"] = [written(list(examples)) for _, examples in runs]
    if overrides.eval_examples is not None:
        sets = overrides.eval_examples if isinstance(overrides.eval_examples, dict) else {"": overrides.eval_examples}
        settings["validation_file"] = [
            f"{name}={written(read(each).labelled_examples())}".removeprefix("=") for name, each in sets.items()
        ]
    if overrides.train_examples is not None or overrides.eval_examples is not None:
        settings = {name: value for name, value in settings.items() if not name.endswith("_column")}
    if save_model:
        remove_folder(inputs / "model")
        save_model(inputs / "model")
        digest = fingerprint([sha256_of(path) for path in list_folder(inputs / "model")])
        folder = inputs / f"model-{digest[:16]}"
        remove_folder(inputs / "model") if folder.exists() else (inputs / "model").rename(folder)
        settings |= {"model_name_or_path": str(folder), "tokenizer_name": None, "model_revision": None}

    code = {
        name: part
        for name in ("schedule", "compute_loss", "compute_metrics", "callbacks")
        if (part := getattr(overrides, name))
    }
    if optimizer := overrides.optimizer:
        schedule, (spared_names, _) = schedule_of(optimizer), SPARED_FROM_DECAY
        described = optimizer_config(optimizer) | ({"learning_rate": schedule} if schedule else {})
        attributes = {spared_names: getattr(optimizer, spared_names)} if hasattr(optimizer, spared_names) else {}
        code["optimizer"] = (type(optimizer), described, attributes)
    try:
        pickled = (
            import_extra("cloudpickle", "optuna", "Sending your functions to the trials").dumps(code) if code else b""
        )
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"Trials run in other processes, and your functions or callbacks cannot be sent there: {error}."
        ) from None
    return replace(search, settings=settings, overrides=pickled)
