"""Runs a model or an ensemble without training it: `evaluate` and `predict`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from squad_job import runtime, watchdog
from squad_job.cluster import launched_as
from squad_job.config import TRAINING_SETTINGS, Config, settings_with_role
from squad_job.data.examples import Example
from squad_job.data.selection import Selection, select_to_answer
from squad_job.errors import InputError
from squad_job.evaluation.results import Results, combined, log_baselines, write_sets
from squad_job.files import list_folder, require_writable
from squad_job.methods.ensemble import Ensemble
from squad_job.places import RECORD, Places, default_run_name
from squad_job.training.held_out import HeldOut
from squad_job.training.identity import held_out_content
from squad_job.training.outputs import publishing_results
from squad_job.training.question_sets import RunData
from squad_job.training.rescoring import amend_run, scored_otherwise
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)


class Answerer(Protocol):
    """Every rank calls it. Only rank 0 need get results."""

    @property
    def model_type(self) -> str: ...

    def answer_held_out(self) -> Mapping[str, Results]:
        """The config's validation sets, by name."""

    @property
    def judging(self) -> dict[str, Any]:
        """How they were scored, as a run's record has it."""

    def answer(self, read: Callable[[], Sequence[Example]], *, cached: bool) -> Results | None:
        """Questions with no labels."""

    def write_own_files(self, staging: Path, folder: Path) -> None:
        """Into `staging`, from which they move to `folder`."""


class _OneModel:
    def __init__(self, config: Config) -> None:
        self._bench = Workbench(config)
        self.model_type = self._bench.model_config.model_type
        self.judging: dict[str, Any] = {}

    def answer_held_out(self) -> Mapping[str, Results]:
        bench = self._bench
        data = self._prepare(lambda: bench.select(training=False))
        config, trained_with = bench.config, bench.record.get("settings", {})
        name = " ".join(config.validation_file or config.train_file) or config.dataset
        self.judging = {k: v for k, v in settings_with_role(config, "judging").items() if k not in TRAINING_SETTINGS}
        self.judging["validation data"] = held_out_content(name, data)
        windows = {k: v for k, v in settings_with_role(config, "course").items() if k not in TRAINING_SETTINGS}
        if other := [f"--{k} {v}" for k, v in windows.items() if trained_with.get(k, v) != v]:
            self.judging |= scored_otherwise(" ".join(other))
        return self._answer(data)

    def answer(self, read: Callable[[], Sequence[Example]], *, cached: bool) -> Results | None:
        self._bench.settle_no_answer_without_labels()
        if cached:
            return self._answer(self._prepare(lambda: Selection([], {"": list(read())}, False))).get("")
        examples = self._bench.cluster.from_first(read)
        self._bench.require_fit_to_answer()
        return self._bench.answer(examples)

    def write_own_files(self, staging: Path, folder: Path) -> None:
        pass

    def _prepare(self, select: Callable[[], Selection]) -> RunData:
        with closing(self._bench.begin_preparing(select)) as preparation:
            self._bench.require_fit_to_answer()
            return self._bench.finish_preparing(preparation)

    def _answer(self, data: RunData) -> Mapping[str, Results]:
        return HeldOut(self._bench, self._bench.evaluator(), data.held_out, lambda: None).results()


def evaluate(config: Config) -> dict[str, float]:
    """Writes the `eval_*` files, and returns the scores on every rank."""
    with watchdog.watching(config.stall_timeout, *launched_as()):
        cluster, answerer = runtime.start(), _answerer(config)
        folder = _output_dir(config, answerer, "evaluate", config)
        guest = cluster.from_first(lambda: _as_a_guest_in(folder, config))
        results = answerer.answer_held_out()
        if guest:
            caveat = f"These scores are of {guest}, not of the model in this folder."
            results = {name: replace(each, caveats=[caveat, *each.caveats]) for name, each in results.items()}
        log_baselines(results)
        scores = cluster.from_first(lambda: combined({name: each.scores for name, each in results.items()}))
        _publish(answerer, folder, lambda staging: write_sets(results, staging))
        cluster.from_first(lambda: amend_run(folder, results, answerer.judging | scored_otherwise(guest)))
        return scores


def predict_file(config: Config, source: str) -> dict[str, Any]:
    """Writes the `predict_*` files, and returns where they are."""
    with watchdog.watching(config.stall_timeout, *launched_as()):
        answerer = _answerer(config, predicting=True)
        folder = _output_dir(config, answerer, "predict", replace(config, validation_file=(source,)))
        results = answerer.answer(lambda: select_to_answer(config, source)[: config.max_eval_samples], cached=True)

        def write(staging: Path) -> None:
            assert results
            results.write_predictions(staging, "predict")
            results.write_answers(staging / "predict_answers.jsonl")
            if (folder / "eval_results.json").exists():
                _set_apart_from_scores(staging)

        _publish(answerer, folder, write)
        return {"questions": len(results.examples) if results else 0, "output_dir": str(folder)}


def predict_one(config: Config, read: Callable[[], Example]) -> dict[str, Any] | None:
    """Touches no disk but to read."""
    with watchdog.watching(config.stall_timeout, *launched_as()):
        answerer = _answerer(replace(config, disable_tqdm=True), predicting=True)
        results = answerer.answer(lambda: [read()], cached=False)
        return results.answers[0].summary() if results else None


def _set_apart_from_scores(staging: Path) -> None:
    """The files that go with a folder's scores must stay, so there every name of ours starts with predict_."""
    for path in list_folder(staging):
        if not path.name.startswith("predict_"):
            path.rename(staging / f"predict_{path.name}")


def _answerer(config: Config, *, predicting: bool = False) -> Answerer:
    if config.ensemble:
        return Ensemble(config, predicting=predicting)
    return _OneModel(config)


def _as_a_guest_in(folder: Path, config: Config) -> str | None:
    """The name of what is scored, if the folder holds another model."""
    if not (folder / RECORD).exists() or Path(config.model_name_or_path).resolve() == folder.resolve():
        return None
    if not config.overwrite_output_dir:
        raise InputError(
            f"{folder} holds another model and its scores. To score that model, pass it as --model. Otherwise choose "
            "another --output_dir, or pass --overwrite_output_dir."
        )
    return " and ".join(config.ensemble) or config.model_name_or_path


def _output_dir(config: Config, answerer: Answerer, command: str, named_after: Config) -> Path:
    def choose() -> Path:
        naming = replace(named_after, model_name_or_path="ensemble") if config.ensemble else named_after
        name = config.run_name or f"{command}-{default_run_name(naming)}"
        folder = Places.of(config, answerer.model_type, name).output_dir
        require_writable(folder, "--output_dir")
        return folder

    return runtime.start().from_first(choose)


def _publish(answerer: Answerer, folder: Path, write: Callable[[Path], None]) -> None:
    def publish() -> None:
        with publishing_results(folder) as staging:
            write(staging)
            answerer.write_own_files(staging, folder)

    runtime.start().from_first(publish)
    log.info("The results are in %s", folder)
