"""Chooses the calibration that gives a model's answers their confidence."""

import logging
from dataclasses import replace
from pathlib import Path

from squad_job.config.groups import UseSettings
from squad_job.errors import InputError
from squad_job.evaluation.confidence import FEWEST_QUESTIONS, Calibration
from squad_job.model.files.record import CALIBRATION
from squad_job.model.source import Source
from squad_job.tasks.base import task_class_of
from squad_job.tasks.multi_span.results import UNFITTED_THRESHOLD
from squad_job.tasks.multi_span.task import MultiSpan

log = logging.getLogger(__name__)


def own_calibration(source: Source) -> Calibration | None:
    """Returns the calibration that was saved with a model. The Hub is asked only for one that our job made."""
    if not source.files or (source.revision and not source.record):
        return None
    return calibration_at(source.files.optional_file(CALIBRATION), task_class_of(source).name)


def calibration_at(path: Path | None, task: str) -> Calibration | None:
    """Reads a calibration. If it is missing or damaged, this returns None, as the model can answer without one."""
    try:
        return Calibration.read(path, task) if path and path.is_file() else None
    except InputError as error:
        log.warning("The answers get no confidence: %s", error)
        return None


def choose_calibration(settings: UseSettings, own: Calibration | None, task: str) -> Calibration | None:
    chosen = Calibration.read(Path(settings.calibration).expanduser(), task) if settings.calibration else own
    require_confidence(settings.min_confidence, chosen)
    return chosen


def with_span_threshold(calibration: Calibration | None, asked: float | None) -> Calibration:
    """Returns a multi-span model's calibration, with the threshold that the model answers at."""
    if asked is None and calibration and calibration.span_threshold is not None:
        return calibration
    threshold = UNFITTED_THRESHOLD if asked is None else asked
    return replace(calibration or Calibration(MultiSpan.name, {}), span_threshold=threshold, is_threshold_fitted=False)


def require_confidence(min_confidence: float | None, calibration: Calibration | None) -> None:
    if min_confidence and not (calibration and calibration.weights):
        raise InputError(
            f"--min_confidence needs a calibration, and this model has none. Run the evaluate command on "
            f"{FEWEST_QUESTIONS} or more labelled questions that it was not trained on, and give the {CALIBRATION} "
            "that it writes as --calibration."
        )
