"""Fills a folder with a model's ONNX export, having checked it against the model."""

import logging
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from squad_job.config import Config
from squad_job.data.batches import Batcher
from squad_job.data.examples import Example
from squad_job.data.overlap import Overlap, trained_contexts
from squad_job.data.reading.reader import read_examples
from squad_job.errors import InputError, JobError
from squad_job.evaluation.calibration import Calibration
from squad_job.evaluation.results import Results
from squad_job.inference.caveats import among
from squad_job.inference.onnx.converting import quantize, write_onnx
from squad_job.inference.onnx.running import onnx_runner, open_session
from squad_job.inference.run_windows import run_windows
from squad_job.inference.runner import shows_bars
from squad_job.inference.tf_runner import TensorFlowRunner
from squad_job.model.export import Exporter
from squad_job.model.files.finding import ONNX
from squad_job.model.weights import Model
from squad_job.runtime.devices import own_cores
from squad_job.tasks.base import Task

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # relative to the largest logit, or absolute if that is below 1
_CHECKED_WINDOWS, _CHECK_BATCH_SIZE = 24, 4
_HIGH_COST = 2  # points of F1


@dataclass(frozen=True)
class Exported:
    figures: dict[str, Any]
    results: Results  # the export's, on the questions that it was checked with


def export_onnx(
    task: Task,
    model: Model,
    settings: Config,
    folder: Path,
    *,
    int8: bool,
    held_out: Sequence[Example],
    calibration: Calibration | None,
) -> Exported:
    """Writes the export, and compares its answers with those of the model, which has this `calibration`.

    With no `held_out` questions, it is checked on the package's sample, and gets no scores.
    """
    path, tokenizer = folder / ONNX, task.source.tokenizer
    examples = held_out or read_examples(str(files("squad_job") / "demo" / "dev.json"))
    windows = task.windowing.make(examples)
    log.info("Converting %s", task.source.name)
    write_onnx(model, tokenizer.model_input_names, task.source.longest_window or settings.max_seq_length, path)
    Exporter(model, tokenizer).write_all_but_weights(folder)

    log.info("Checking the export against the model, on %d questions", len(examples))
    execution = task.execution(settings, training=False)
    expected = run_windows(TensorFlowRunner(task.inference(model, execution), execution, settings), windows)
    difference = _checked_difference(path, Batcher(windows, "padded", 1, settings.max_seq_length), expected.outputs)
    if int8:
        quantize(path)
    found = run_windows(onnx_runner(path, bar=shows_bars(settings)), windows)
    overlap = Overlap.of(held_out, trained_contexts(task.source.record))
    for warning in among("scored", filter(None, [overlap.warning])):
        log.warning("%s", warning)
    is_fitted = calibration and calibration.null_threshold == settings.null_score_diff_threshold
    fit_contexts = frozenset(calibration.contexts_among(held_out) if calibration and is_fitted else ())
    before, after = (
        replace(
            task.results(examples, windows, each.outputs),
            calibration=calibration,
            seen=overlap.seen,
            threshold_contexts=fit_contexts,
        )
        for each in (expected, found)
    )
    after = replace(after, scored_like=before)
    answers = ([[answer.text for answer in each.top(own)] for own in each.predictions] for each in (before, after))
    same = sum(map(operator.eq, *answers))
    figures: dict[str, Any] = {
        "precision": "int8" if int8 else "float32",
        "megabytes": round(path.stat().st_size / 1e6, 1),
        "float32_logit_difference": difference,
        "questions": len(examples),
        "same_answers": same,
    }
    if overlap.seen:
        figures["trained_on_questions"] = len(overlap.seen)
    for name in filter(before.scores.__contains__, ("exact", "f1", "unseen_exact", "unseen_f1") if held_out else ()):
        own, exported = before.scores[name], after.scores[name]
        figures[name] = {"model": own, "export": exported, "cost": own - exported}
    if int8 and not held_out:
        log.info("To see what int8 costs in F1, give a --validation_file")
    elif int8:
        cost = figures["f1"]["cost"]
        log.log(logging.WARNING if cost > _HIGH_COST else logging.INFO, "int8 costs %.2f points of F1", cost)
    return Exported(figures, after)


def _checked_difference(path: Path, batcher: Batcher, expected: list[np.ndarray]) -> float:
    """Returns the largest difference in logits, or raises. It tries windows of all lengths, in padded batches."""
    by_length = np.argsort(batcher.windows.lengths)
    chosen = by_length[np.linspace(0, len(by_length) - 1, _CHECKED_WINDOWS).astype(int)]
    try:
        logits_of = open_session(path, own_cores())
    except InputError as error:
        raise JobError(f"The converted model does not load, so nothing is written. {error}") from None
    gaps = [
        np.abs(row[:, : expected[index].shape[1]] - expected[index]).max()
        for group in chosen.reshape(_CHECK_BATCH_SIZE, -1).T
        for index, row in zip(group, logits_of(batcher(group)), strict=True)
    ]
    difference, largest = float(np.max(gaps)), max(np.abs(expected[index]).max() for index in chosen)
    if not difference <= _TOLERANCE * max(largest, 1):
        raise JobError(
            f"The export's logits differ from the model's by up to {difference:.3g}, so nothing is written. Use the "
            "model's own folder."
        )
    return difference
