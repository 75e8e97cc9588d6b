"""Opens and continues the runs, searches and exports that releases 1.0.0 and 1.1.0 stored."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from squad_job.config import Config
from squad_job.config.declaration import as_default, is_default
from squad_job.data.cache import Windowing
from squad_job.errors import InputError
from squad_job.evaluation.confidence import Calibration
from squad_job.model.files.record import RunRecord
from squad_job.model.model_types import POSITIONS_AFTER_PADDING
from squad_job.model.source import Source
from squad_job.runs.lineage import LIMITS, Lineage
from squad_job.runs.source_identity import by_config, by_source
from squad_job.runtime.files import read_json
from squad_job.tasks.base import Task
from squad_job.tasks.generative.windows import CuttingEnds, KeepingAnswers

if TYPE_CHECKING:
    from squad_job.model.weights import Model

CURRENT_DEFAULTS = 2  # A record's `defaults_version`. Up to 1.1.0, it had none.
LATER_SETTINGS = {"align_to_words": False}  # as earlier releases behaved without them
DATA_RULES = 3  # A record's `data_rules`, by which files are read and windows labelled. 1.0.0 recorded none.
_RELEASES = {1: "1.0.0", 2: "1.1.0"}
# The entries of a run's record that depend on how its files were read.
_FROM_DATA = frozenset({"training data", "validation data", "version_2_with_negative"})


def earlier_release(record: Mapping[str, Any]) -> str | None:
    """Names the release that read a record's files, unless it read them by today's rules."""
    return _RELEASES.get(record.get("data_rules", 1))


def excused_entries(record: Mapping[str, Any], inherited: frozenset[str], *, accepts_other_data: bool) -> set[str]:
    """Names the entries in which an earlier release's run may differ from today's record, and still be the same run.

    Those releases read some files differently. A hash cannot tell that from an edit, so the user must accept it.
    """
    release = earlier_release(record)
    return {*(_FROM_DATA if release and accepts_other_data else ()), *(inherited if release == "1.0.0" else ())}


def advice_on_other_data(record: Mapping[str, Any], folder: Path) -> str:
    """Tells how to accept other data for the earlier release's run or search in this folder."""
    return (
        f"\nRelease {earlier_release(record)} began it, and may have read the same files differently. If you have not "
        f"changed them, add --resume_from_checkpoint {shlex.quote(str(folder))} to go on with today's reading."
    )


def inherited_settings(asked: Config, source: Source) -> frozenset[str]:
    """Names the answer settings that now come from the starting model's run. Release 1.0.0 ignored those."""
    trained_with = source.trained_with
    is_inherited = {
        "version_2_with_negative": asked.version_2_with_negative is None
        and trained_with.get("version_2_with_negative"),
        "language": is_default(asked.language) and "language" in trained_with,
    }
    return frozenset(filter(is_inherited.get, is_inherited))


class Defaults:
    """The behaviour that a run began with, and keeps when it resumes. This class is today's, and changes nothing."""

    version = CURRENT_DEFAULTS

    def settings(self, asked: Config, with_models: Config) -> Config:
        """Returns the settings to resolve, from those `asked` and the same with the model's defaults filled in."""
        return asked

    def lineage(self, lineage: Lineage) -> Lineage:
        return lineage

    def windowings(self, task: Task) -> tuple[Windowing, Windowing]:
        """Returns what makes the held-out windows, and what makes the training windows."""
        return task.windowing, task.training_windowing

    def adapt(self, model: "Model") -> None:
        """Makes a loaded model compute as it did in the run."""

    def cadence(self, settings: Config, total_steps: int) -> Config:
        """Returns the settings from which to work out how often to evaluate."""
        return settings


class _DefaultsUpTo11(Defaults):
    """The behaviour of releases 1.0.0 and 1.1.0."""

    version = 1

    def settings(self, asked: Config, with_models: Config) -> Config:
        """Limits did not follow the data, answers were not widened to words, and a reasoning block stayed open."""
        limits: dict[str, Any] = {name: int(getattr(with_models, name)) for name in (*LIMITS, "max_seq_length")}
        close_reasoning = None if with_models.close_reasoning is None else False
        return replace(asked, **limits, align_to_words=bool(asked.align_to_words), close_reasoning=close_reasoning)

    def lineage(self, lineage: Lineage) -> Lineage:
        """The held-out split took no notice of what the starting model had been trained on."""
        return Lineage(frozenset(), [])

    def windowings(self, task: Task) -> tuple[Windowing, Windowing]:
        """A long prompt lost the end of its context, in training and in evaluation."""
        if not isinstance(today := task.training_windowing, KeepingAnswers):
            return super().windowings(task)
        cutting = CuttingEnds(**{each.name: getattr(today, each.name) for each in fields(today)})
        return cutting, cutting

    def adapt(self, model: "Model") -> None:
        """A RoBERTa numbered its positions as if its pad_token_id were 1."""
        from squad_job.model.stock.models import number_positions

        if model.config.model_type in POSITIONS_AFTER_PADDING:
            model.config.pad_token_id = 1
            if model.stock is not None:
                number_positions(model.stock)

    def cadence(self, settings: Config, total_steps: int) -> Config:
        """A frequency that was given was shortened too, if it exceeded the run or equalled the default."""
        validate, evaluate = settings.validate_frequency or 0, settings.evaluate_frequency or 0
        every = (validate or evaluate) if settings.metric_for_best_model.startswith("val_") else (evaluate or validate)
        if every >= total_steps or (validate, evaluate) == (Config.validate_frequency, 0):
            return replace(settings, validate_frequency=as_default(validate), evaluate_frequency=as_default(evaluate))
        return replace(settings, validate_frequency=int(validate))


def defaults_of(version: int) -> Defaults:
    return _DefaultsUpTo11() if version == _DefaultsUpTo11.version else Defaults()


def defaults_version_of(record: Mapping[str, Any]) -> int:
    """Returns the version of the defaults that a stored run or search began with."""
    return record.get("defaults_version", _DefaultsUpTo11.version)


def defaults_of_model(record: Mapping[str, Any]) -> Defaults:
    """Returns the defaults of the release that saved a model, even if `evaluate` has written its record since."""
    is_old = record and not record.keys() & {"defaults_version", "open_limits"}
    return _DefaultsUpTo11() if is_old else Defaults()


def threshold_in_results(record: Mapping[str, Any]) -> float | None:
    """Returns the best threshold for "no answer" of a model from 1.1.0 or before, whose calibration has none."""
    is_old = isinstance(defaults_of_model(record), _DefaultsUpTo11)
    return record.get("results", {}).get("best_f1_thresh") if is_old else None


def upgraded_run_record(record: RunRecord, folder: Path) -> RunRecord:
    """Makes the record of the run in this folder comparable with today's."""
    architecture = record.get("architecture", {})
    if not architecture:  # Release 1.0.0 recorded none, but saved the config beside the weights.
        with suppress(InputError):
            architecture = read_json(folder / "config.json")
    if earlier_release(record):  # `_DefaultsUpTo11.adapt` may have changed this field since.
        architecture = {name: value for name, value in architecture.items() if name != "pad_token_id"}
    task = {"task": "generative" if record["settings"].get("prompt_template") else "extractive"}
    course, judging = task | record["course"], LATER_SETTINGS | record["judging"]
    return record | {"architecture": architecture, "course": course, "judging": judging}


def upgraded_search_record(record: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Makes a search's record comparable with today's, which has these settings."""
    if "settings" not in record:  # The search is new.
        return {"data_rules": DATA_RULES, "defaults_version": CURRENT_DEFAULTS} | record
    if "contents" in record:
        return {"data_rules": 2} | record
    # Release 1.0.0 wrote it, and left out --language squad, which was its default.
    language = {"language": "squad"} if settings.get("language") == "squad" else {}
    return record | {"settings": language | record["settings"]}


def is_export_of_same_model(earlier: RunRecord, record: RunRecord) -> bool:
    """Compares two ONNX exports by their model's name and unrounded scores, as 1.1.0 recorded no hash."""
    return earlier["onnx"].get("of") == record["onnx"]["of"] and earlier.get("results") == record.get("results")


def clean_calibration(path: Path) -> None:
    """Rewrites a calibration file from 1.1.0 without the paths and hashes that it had."""
    with suppress(InputError):
        if isinstance(saved := read_json(path), dict) and saved.get("contexts"):
            Calibration.read(path, saved.get("task", "")).write(path)


def labels_before_probes(code: Any) -> list[str]:
    """Returns the labels that 1.1.0 may have given a caller's code. NumPy 1 wrote np.float64(0.1) as 0.1."""

    def label(legacy: Any) -> str:
        with np.printoptions(legacy=legacy):
            return by_config(code, code.get_config()) if hasattr(code, "get_config") else by_source(code)

    try:
        return [label(False), label("1.25")]
    except NotImplementedError:  # 1.1.0 could not run with a Keras schedule that has no config.
        return []
