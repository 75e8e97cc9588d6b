"""Describes where a folder's scores come from, and keeps a run's record and card true when `evaluate` replaces them."""

import enum
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.config.paths import FOLDER_SETTINGS, write_settings
from squad_job.config.roles import saved_settings, settings_with_role
from squad_job.data.question_sets import QuestionSets
from squad_job.data.selection import describe_set
from squad_job.errors import InputError
from squad_job.evaluation.confidence import FEWEST_QUESTIONS
from squad_job.evaluation.results import (
    RESULTS_FILE,
    OriginOf,
    Results,
    combined,
    intervals_of,
    seen_counts,
    warnings_of,
)
from squad_job.evaluation.score_sheet import Origin
from squad_job.model.files.finding import has_weights, is_onnx_folder
from squad_job.model.files.record import CALIBRATION, CARD, RECORD, RUN_CONFIG, RunRecord, read_record, write_record
from squad_job.runs.card.writing import with_new_scores
from squad_job.runs.identity import content, held_out_content
from squad_job.runtime.files import fingerprint, read_json, whole_file

log = logging.getLogger(__name__)


def origins_in_training(record: RunRecord, settings: Config, *, has_own_examples: bool) -> OriginOf:
    def origin_of(name: str, results: Results, shown: Callable[[str], str]) -> Origin:
        model = f"{shown(record['run_name'])}, fine-tuned from {shown(record['base_model']['name'])}"
        described = describe_set(settings, name, is_held_out=results.is_held_out, shown=shown)
        data = f"{name or 'the'} examples given in Python" if has_own_examples else described
        return Origin(model, data, _without_folders(record["settings"]))

    return origin_of


def origins_in_evaluate(settings: Config, trained_with: dict[str, Any], *, in_own_folder: bool) -> OriginOf:
    """Describes the scores of `evaluate`. The settings that only training has are those of the model's own run."""
    own = {*TRAINING_SETTINGS, "train_file", *(("model_name_or_path", "run_name") if in_own_folder else ())}
    saved = saved_settings(settings) | {name: value for name, value in trained_with.items() if name in own}
    settings = replace(settings, folds=None)  # Only training has them.

    def origin_of(name: str, results: Results, shown: Callable[[str], str]) -> Origin:
        model = " and ".join(map(shown, settings.ensemble or (settings.model_name_or_path,)))
        data = describe_set(settings, name, is_held_out=results.is_held_out, shown=shown)
        return Origin(model, data, _without_folders(saved))

    return origin_of


def _without_folders(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in FOLDER_SETTINGS}


def is_own_folder(folder: Path, config: Config) -> bool:
    return not config.ensemble and Path(config.model_name_or_path).resolve() == folder.resolve()


class Fate(enum.Enum):
    """Says what `evaluate` does with its folder's calibration.json, which the report must then describe."""

    KEEP = "It is left as it is."
    COPY = "It becomes the one in use."
    FIT = "It is fitted on these answers, if they are enough."


def calibration_fate(folder: Path, config: Config, first_set: str, first: Results) -> Fate:
    if _keeps_its_calibration(folder, config, first_set):
        return Fate.KEEP
    if config.calibration or config.min_confidence:
        return Fate.COPY
    if first.fitting.has_enough or not (first.calibration or (folder / CALIBRATION).exists()):
        return Fate.FIT
    log.info("The calibration stays as it is, as under %d questions are new to the model", FEWEST_QUESTIONS)
    return Fate.KEEP if is_own_folder(folder, config) else Fate.COPY


def _keeps_its_calibration(folder: Path, config: Config, first_set: str) -> bool:
    """Tells whether `evaluate` must write no calibration: it would be another model's, or replace one still wanted."""
    path = folder / CALIBRATION
    if config.calibration and Path(config.calibration).expanduser().resolve() == path.resolve():
        return True
    if not is_own_folder(folder, config):
        return has_weights(folder) or is_onnx_folder(str(folder))
    own_sets = _own_sets(read_record(folder / RECORD))
    return path.exists() and bool(config.max_eval_samples or (own_sets and first_set not in own_sets))


def _own_sets(record: RunRecord) -> dict[str, str]:
    """Maps each set that the run scored to its file of results."""
    return {found[1] or "": found[0] for found in map(RESULTS_FILE.fullmatch, record.get("files", ())) if found}


def guest_in(folder: Path, config: Config) -> str | None:
    """Names the scored model if the folder holds another one, which needs --overwrite_output_dir."""
    if not (folder / RECORD).exists() or is_own_folder(folder, config):
        return None
    if not config.overwrite_output_dir:
        raise InputError(
            f"{folder} holds another model and its scores. To score that model, pass it as --model. Otherwise choose "
            "another --output_dir, or pass --overwrite_output_dir."
        )
    return " and ".join(config.ensemble) or config.model_name_or_path


def judging_of(
    settings: Config, questions: QuestionSets, trained_with: dict[str, Any], guest: str | None
) -> dict[str, Any]:
    """Returns the evaluation settings to record for `evaluate`. `guest` names a model that is not the folder's own."""
    training, evaluation = (
        {name: value for name, value in settings_with_role(settings, role).items() if name not in TRAINING_SETTINGS}
        for role in ("course", "judging")
    )
    files = " ".join(settings.validation_file or settings.train_file) or settings.dataset
    evaluation["validation data"] = held_out_content(files, questions)
    unlike_run = [f"--{name} {value}" for name, value in training.items() if trained_with.get(name, value) != value]
    unlike_run += [f"--min_confidence {settings.min_confidence}"] if settings.min_confidence else []
    if how := guest or " ".join(unlike_run):
        # No run has this entry, so the run, if it is started again, scores its own model anew.
        evaluation["scoring"] = content("model", f"by evaluate, with {how}", fingerprint(how))
    return evaluation


def update_run(folder: Path, by_set: Mapping[str, Results], judging: dict[str, Any], limits: dict[str, int]) -> None:
    """Updates a run's record and card, once the files are in place. A set that the run did not score changes nothing.

    `limits` are those that followed the data. The model keeps them, so that it answers as it was scored.
    """
    record = read_record(folder / RECORD)
    own_sets = _own_sets(record)
    replaced = [own_sets[name] for name in by_set if name in own_sets]
    if not replaced:
        return
    first_scored, by_set = next(iter(by_set)), {name: each for name, each in by_set.items() if name in own_sets}
    scores = {name: read_json(folder / file) for name, file in own_sets.items() if (folder / file).is_file()}
    # The unnamed set gives the plain keys, and failing that the first one just scored.
    scores = {name: scores[name] for name in ("", *by_set, *scores) if name in scores}
    results = combined(scores)
    # Only a set that allows "no answer" has odds.
    files = [name for name in record["files"] if (folder / name).exists() or not name.endswith("_null_odds.json")]
    seen = record.get("seen_questions", {}) | seen_counts(by_set)
    intervals = record.get("intervals", {}) | intervals_of(by_set)
    amended: RunRecord = record | {
        "results": results,
        "judging": {name: value for name, value in record["judging"].items() if name != "scoring"} | judging,
        "cross_validated": [name for name in record.get("cross_validated", ()) if name not in by_set],
        "verdicts": {name: own for name, own in record.get("verdicts", {}).items() if name not in by_set},
        "intervals": {name: intervals.get(name, {}) for name in scores},
        "score_warnings": record.get("score_warnings", {}) | warnings_of(by_set),
        "seen_questions": {name: seen.get(name, 0) for name in scores},
        "settings": record["settings"] | limits,
        "files": files,
    }
    if (card := folder / CARD).is_file():
        # The Hub would list the plain keys under the name of the first file just scored, and as the model's own.
        for_the_hub = "scoring" not in judging and next(iter(scores)) == first_scored
        text = with_new_scores(card.read_text("utf-8", "surrogateescape"), amended, for_the_hub=for_the_hub)
        with whole_file(card) as partial:
            partial.write_text(text, "utf-8", "surrogateescape")
    if limits:
        write_settings(folder / RUN_CONFIG, amended["settings"])
    write_record(folder, amended)
    log.warning(
        "The run's own scores (F1 %.1f on %s) are replaced by these (F1 %.1f): in %s with the predictions and the "
        "report, in %s and in %s",
        *(record["results"]["f1"], record["judging"]["validation data"]["name"], results["f1"]),
        *(", ".join(replaced), CARD, RECORD),
    )
