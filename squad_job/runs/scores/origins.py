"""Describes the model, the data and the settings behind a folder's scores, for its report and per-question scores."""

from typing import Any

from squad_job.config import Config
from squad_job.config.groups import TRAINING_SETTINGS
from squad_job.config.private import FOLDER_SETTINGS
from squad_job.config.roles import saved_settings
from squad_job.data.selection import describe_set
from squad_job.evaluation.results import OriginOf, Results
from squad_job.evaluation.score_sheet import Origin
from squad_job.model.files.record import RunRecord


def origins_in_training(record: RunRecord, settings: Config, *, has_own_examples: bool) -> OriginOf:
    model = f"{record['run_name']}, fine-tuned from {record['base_model']['name']}"

    def origin_of(name: str, results: Results) -> Origin:
        described = describe_set(settings, name, is_held_out=results.is_held_out)
        data = f"{name or 'the'} examples given in Python" if has_own_examples else described
        return Origin(model, data, _without_folders(record["settings"]))

    return origin_of


def origins_in_evaluate(settings: Config, trained_with: dict[str, Any], *, in_own_folder: bool) -> OriginOf:
    """Describes the scores of `evaluate`. The settings that only training has are those of the model's own run."""
    own = {*TRAINING_SETTINGS, "train_file", *(("model_name_or_path", "run_name") if in_own_folder else ())}
    saved = saved_settings(settings) | {name: value for name, value in trained_with.items() if name in own}
    model = " and ".join(settings.ensemble) or settings.model_name_or_path
    return lambda name, results: Origin(
        model, describe_set(settings, name, is_held_out=results.is_held_out), _without_folders(saved)
    )


def _without_folders(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in FOLDER_SETTINGS}
