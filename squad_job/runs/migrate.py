"""Opens and continues the runs, searches and exports that releases 1.0.0 and 1.1.0 stored."""

import logging
import math
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from squad_job.config import Config
from squad_job.config.declaration import as_default, is_default
from squad_job.config.given import config_of_names
from squad_job.config.roles import family_in
from squad_job.data.cache import Windowing
from squad_job.data.overlap import trained_contexts
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import BY_CONTEXT, describe_set, select_examples
from squad_job.errors import InputError
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.results import file_prefix
from squad_job.evaluation.score_sheet import Origin, ScoreSheet
from squad_job.evaluation.scoring import Rules, SpanCounts, score_answer, summarise
from squad_job.model.files.record import RECORD, RUN_CONFIG, RunRecord, read_record
from squad_job.model.model_types import POSITIONS_AFTER_PADDING
from squad_job.model.source import Source
from squad_job.runs.lineage import LIMITS, Lineage
from squad_job.runs.source_identity import by_config, by_source
from squad_job.runtime.files import read_json
from squad_job.tasks.base import Task
from squad_job.tasks.generative.windows import CuttingEnds, KeepingAnswers

if TYPE_CHECKING:
    from squad_job.model.weights import Model

log = logging.getLogger(__name__)

CURRENT_DEFAULTS = 2  # A record's `defaults_version`. Up to 1.1.0, it had none.
_LATER_SETTINGS = {"align_to_words": False}  # as earlier releases behaved without them
DATA_RULES = 3  # A record's `data_rules`, by which files are read and windows labelled. 1.0.0 recorded none.
_RELEASES = {1: "1.0.0", 2: "1.1.0"}
SEARCH_DATA = "the hash of the questions (--train_file, --validation_file)"  # as a search's comparison names it
# The entries of a record that depend on how its files were read.
_FROM_DATA = frozenset({"training data", "validation data", "version_2_with_negative"})


def _earlier_release(record: Mapping[str, Any]) -> str | None:
    """Names the release that read a record's files, unless it read them by today's rules."""
    return _RELEASES.get(record.get("data_rules", 1))


def excused_entries(record: Mapping[str, Any], inherited: frozenset[str], *, accepts_other_data: bool) -> set[str]:
    """Names the entries in which an earlier release's run may differ from today's record, and still be the same run.

    Those releases read some files differently. A hash cannot tell that from an edit, so the user must accept it.
    """
    release = _earlier_release(record)
    return {*(_FROM_DATA if release and accepts_other_data else ()), *(inherited if release == "1.0.0" else ())}


def advice_on_other_data(record: Mapping[str, Any], folder: Path, differing: Iterable[str]) -> str:
    """Tells how to accept other data for the run or search in this folder, if that would excuse all that differs."""
    from_data = {SEARCH_DATA} if "space" in record else _FROM_DATA
    if not (_earlier_release(record) and set(differing) <= from_data):
        return ""
    return (
        f"\nRelease {_earlier_release(record)} began it, and may have read the same files differently. If you have not "
        f"changed them, add --resume_from_checkpoint {shlex.quote(str(folder))} to go on with today's reading."
    )


def warn_of_excused(what: str, excused: Mapping[str, str], consequence: str) -> None:
    """Lists the differences that were let through, if any, for a "run" or a "search"."""
    if excused:
        listed = "".join(f"\n  {line}" for line in excused.values())
        began = f"An earlier release began this {what}, and its input now reads differently."
        log.warning("%s %s%s", began, consequence, listed)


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

    def never_held_out(self, lineage: Lineage) -> frozenset[str]:
        """Returns the hashes of the contexts that the split must not hold out: those the model was trained on."""
        return lineage.trained_on

    def open_limits(self, lineage: Lineage) -> list[str]:
        """Names the limits on answers that the run may raise to fit its data."""
        return lineage.open_limits

    def windowings(self, task: Task) -> tuple[Windowing, Windowing]:
        """Returns what makes the held-out windows, and what makes the training windows."""
        return task.windowing, task.training_windowing

    def adapt(self, model: "Model") -> Callable[[], None]:
        """Makes a loaded model compute as it did in the run, and returns a function that undoes that."""
        return lambda: None

    def cadence(self, settings: Config, total_steps: int) -> Config:
        """Returns the settings that decide how often to evaluate. A subclass adjusts them as its release did."""
        return settings


class _DefaultsUpTo11(Defaults):
    """The behaviour of releases 1.0.0 and 1.1.0."""

    version = 1

    def settings(self, asked: Config, with_models: Config) -> Config:
        """Limits did not follow the data, answers were not widened to words, and a reasoning block stayed open.

        Every model had the same learning rate, and a split took no notice of documents.
        """
        limits: dict[str, Any] = {name: int(getattr(with_models, name)) for name in (*LIMITS, "max_seq_length")}
        close_reasoning = None if with_models.close_reasoning is None else False
        asked = replace(asked, learning_rate=float(asked.learning_rate), group_column=asked.group_column or BY_CONTEXT)
        return replace(asked, **limits, align_to_words=bool(asked.align_to_words), close_reasoning=close_reasoning)

    def never_held_out(self, lineage: Lineage) -> frozenset[str]:
        """The held-out split took no notice of what the starting model had been trained on."""
        return frozenset()

    def open_limits(self, lineage: Lineage) -> list[str]:
        return []

    def windowings(self, task: Task) -> tuple[Windowing, Windowing]:
        """A long prompt lost the end of its context, in training and in evaluation."""
        if not isinstance(today := task.training_windowing, KeepingAnswers):
            return super().windowings(task)
        cutting = CuttingEnds(**{each.name: getattr(today, each.name) for each in fields(today)})
        return cutting, cutting

    def adapt(self, model: "Model") -> Callable[[], None]:
        """A RoBERTa numbered its positions as if its pad_token_id were 1."""
        from squad_job.model.stock.models import number_positions

        def number_after(padding: int) -> None:
            model.config.pad_token_id = padding
            if model.stock is not None:
                number_positions(model.stock)

        if model.config.model_type not in POSITIONS_AFTER_PADDING:
            return super().adapt(model)
        undo = partial(number_after, model.config.pad_token_id)
        number_after(1)
        return undo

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


def had_one_rate(record: Mapping[str, Any]) -> bool:
    """Tells whether a run or a search began when every model had the same default learning rate."""
    return "settings" in record and defaults_version_of(record) == _DefaultsUpTo11.version


def is_named_without_rate(record: Mapping[str, Any], default_name: str) -> bool:
    """Tells whether a command means this run, whose name lacks the command's default rate: 1.1.0 had only one."""
    return had_one_rate(record) or record.get("default_name") == default_name  # The latter has replaced such a run.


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
    if _earlier_release(record):  # `_DefaultsUpTo11.adapt` may have changed this field since.
        architecture = {name: value for name, value in architecture.items() if name != "pad_token_id"}
    task = {"task": family_in(record["settings"])}
    training, evaluation = task | record["course"], _LATER_SETTINGS | record["judging"]
    asked = record.get("asked_batch_size") or record["settings"]["per_gpu_batch_size"]
    return record | {"architecture": architecture, "course": training, "judging": evaluation, "asked_batch_size": asked}


def upgraded_search_record(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Makes a search's record comparable with today's. What it did not record is taken to be unchanged."""
    if "settings" not in earlier:  # The search is new.
        return now | {"data_rules": DATA_RULES, "defaults_version": CURRENT_DEFAULTS}
    if "contents" in earlier:
        return now | {"data_rules": 2} | earlier
    # Release 1.0.0 wrote it, and left out --language squad, which was its default.
    language = {"language": "squad"} if now["settings"].get("language") == "squad" else {}
    return now | earlier | {"settings": language | earlier["settings"]}


def is_same_export(earlier: RunRecord, now: RunRecord) -> bool:
    """Compares two ONNX exports by their precision and their model. Release 1.1.0 recorded its scores, but no hash."""
    if earlier.get("onnx", {}).get("precision") != now["onnx"]["precision"]:
        return False
    if "model_sha256" in earlier:
        return earlier["model_sha256"] == now["model_sha256"]
    return earlier["onnx"].get("of") == now["onnx"]["of"] and earlier.get("results") == now.get("results")


def clean_calibration(path: Path) -> None:
    """Rewrites a calibration file from 1.1.0 without the paths and hashes that it had."""
    with suppress(InputError):
        if isinstance(saved := read_json(path), dict) and saved.get("contexts"):
            Calibration.read(path, saved.get("task", "")).write(path)


def labels_before_probes(record: Mapping[str, Any], code: Any) -> list[str]:
    """Returns the labels that a caller's code may have in a record of 1.1.0. NumPy 1 wrote np.float64(0.1) as 0.1."""

    def label(legacy: Any) -> str:
        with np.printoptions(legacy=legacy):
            return by_config(code, code.get_config()) if hasattr(code, "get_config") else by_source(code)

    try:
        return [] if "code" in record else [label(False), label("1.25")]
    except NotImplementedError:  # 1.1.0 could not run with a Keras schedule that has no config.
        return []


def upgraded_score_sheet(sheet: ScoreSheet, folder: Path) -> ScoreSheet:
    """Fills in what an earlier release's scores lack: later settings, and which questions the model was trained on."""
    sheet = replace(sheet, origin=replace(sheet.origin, settings=_LATER_SETTINGS | sheet.origin.settings))
    if sheet.questions[0].seen is not None:
        return sheet
    trained = trained_contexts(read_record(folder / RECORD) or read_record(Path(sheet.origin.model, RECORD)))
    return replace(sheet, questions=[each._replace(seen=each.context in trained) for each in sheet.questions])


def rebuilt_score_sheet(folder: Path, set_name: str) -> ScoreSheet:
    """Works out the per-question scores that 1.0.0 did not save, from its predictions. They must give the saved F1."""
    prefix, settings = file_prefix(set_name), read_json(folder / RUN_CONFIG)
    config = config_of_names(settings, str(folder / RUN_CONFIG))
    config = replace(config, group_column=BY_CONTEXT)
    labels = Labels.GENERATIVE if config.prompt_template else Labels.TRAINING
    examples = select_examples(config, training=False, labels=labels).held_out[set_name]
    texts, scores = (read_json(folder / f"{prefix}_{part}.json") for part in ("predictions", "results"))
    rules = Rules.of(examples, bool(config.version_2_with_negative), config.language)
    answer_scores = [score_answer(example, texts[example.id], rules) for example in examples]
    f1 = summarise(examples, answer_scores, rules)["f1"]
    if len(examples) != scores["total"] or not math.isclose(f1, scores["f1"]):
        raise InputError("Its data no longer gives the scores that it saved.")
    counts = [SpanCounts.of(example, filter(None, [texts[example.id]]), rules.language) for example in examples]
    origin = Origin(str(folder), describe_set(config, set_name), settings)
    return ScoreSheet.of(origin, examples, answer_scores, counts, rules.language)
