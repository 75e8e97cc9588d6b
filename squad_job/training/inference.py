"""Runs a model without training it: `evaluate` and `predict`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from squad_job import watchdog
from squad_job.cluster import launched_as
from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.data.selection import Selection, select_examples, select_to_answer
from squad_job.errors import InputError
from squad_job.files import require_writable
from squad_job.places import RECORD, Places, default_run_name
from squad_job.training.held_out import HeldOut
from squad_job.training.outputs import publishing_results
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)


def evaluate(config: Config) -> dict[str, float]:
    """Writes the `eval_*` files, and returns the scores on every rank."""
    with watchdog.watching(config.stall_timeout, *launched_as()):
        bench = Workbench(config)
        folder = _output_dir(bench, f"evaluate-{default_run_name(config)}")
        bench.cluster.from_first(lambda: _require_no_other_models_results(config, folder))
        data = bench.prepare(lambda: select_examples(config, training=False))
        held_out = HeldOut(bench, bench.evaluator(bench.execution(training=False)), data.held_out, lambda: None)
        scores = held_out.scores()
        _publish(bench, folder, held_out.write_results)
        return scores


def predict_file(config: Config, source: str) -> dict[str, Any]:
    """Writes the `predict_*` files, and returns where they are."""

    def select() -> Selection:
        examples = select_to_answer(config, source)
        return Selection([], {"": examples[: config.max_eval_samples]}, has_unanswerable=False)

    with watchdog.watching(config.stall_timeout, *launched_as()):
        bench = allow_null_as_trained(Workbench(config))
        folder = _output_dir(bench, f"predict-{default_run_name(replace(config, validation_file=(source,)))}")
        (questions,) = bench.prepare(select).held_out
        forward_pass = bench.evaluator(bench.execution(training=False)).run(questions.windows)

        def write(staging: Path) -> None:
            results = bench.results(questions.examples, questions.windows, forward_pass)
            results.write_predictions(staging, "predict")
            results.write_answers(staging / "predict_answers.jsonl")

        _publish(bench, folder, write)
        return {"questions": questions.questions, "output_dir": str(folder)}


def predict_one(config: Config, read: Callable[[], Example]) -> dict[str, Any]:
    """Touches no disk but to read."""
    with watchdog.watching(config.stall_timeout, *launched_as()):
        bench = allow_null_as_trained(Workbench(replace(config, disable_tqdm=True)))
        examples = [bench.cluster.from_first(read)]
        windows = bench.uncached_windows(examples)
        forward_pass = bench.evaluator(bench.execution(training=False)).run(windows)
        return bench.results(examples, windows, forward_pass).answers[0].summary()


def _require_no_other_models_results(config: Config, folder: Path) -> None:
    own_folder = Path(config.model_name_or_path).resolve() == folder.resolve()
    if (folder / RECORD).exists() and not (own_folder or config.overwrite_output_dir):
        raise InputError(
            f"{folder} holds another model and its scores. To score that model, pass it as --model. Otherwise choose "
            "another --output_dir, or pass --overwrite_output_dir."
        )


def allow_null_as_trained(bench: Workbench) -> Workbench:
    """With no labels to go by, "no answer" is allowed if it was in the model's own run."""
    if bench.config.version_2_with_negative is None:
        allowed = bench.record.get("settings", {}).get("version_2_with_negative", False)
        bench.config = replace(bench.config, version_2_with_negative=allowed)
    return bench


def _output_dir(bench: Workbench, default_name: str) -> Path:
    def choose() -> Path:
        folder = Places.of(
            bench.config, bench.model_config.model_type, bench.config.run_name or default_name
        ).output_dir
        require_writable(folder, "--output_dir")
        return folder

    return bench.cluster.from_first(choose)


def _publish(bench: Workbench, folder: Path, write: Callable[[Path], None]) -> None:
    def publish() -> None:
        with publishing_results(folder) as staging:
            write(staging)

    bench.cluster.from_first(publish)
    log.info("The results are in %s", folder)
