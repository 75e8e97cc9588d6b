"""What a reader of a run's scores must know about its data and its training."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from squad_job.config import Config
from squad_job.data.examples import Example
from squad_job.data.overlap import context_marks, overlap_warning, packed, unpacked
from squad_job.evaluation.languages import language_hint
from squad_job.training.callbacks import Log
from squad_job.training.question_sets import QuestionSet, RunData
from squad_job.training.task import Task

log = logging.getLogger(__name__)

# Losses, as multiples of a blind guess's.
_HAS_LEARNT, _BLIND, _WORSE, _FAR_WORSE, _RUINED = 0.8, 0.97, 1.2, 1.5, 3
_STEPS_TO_LEARN = 200


def with_caveats(
    data: RunData, train: Sequence[Example], record: dict[str, Any], task: Task, config: Config
) -> RunData:
    """Also logs them. `record` is of the run that made the model, if it was one of ours."""
    trained = context_marks(train) | unpacked(record.get("trained_contexts", ""))

    def of_held_out(questions: QuestionSet) -> QuestionSet:
        notes, hint = [*task.advice_on(questions.windows, config)], None
        if questions.examples[0].labelled:
            notes = [*filter(None, [overlap_warning(questions.examples, trained, train)]), *notes]
            hint = language_hint(questions.examples, config.language)
        return replace(questions, caveats=[*among(questions.name or "held-out", notes), *filter(None, [hint])])

    data = replace(data, held_out=list(map(of_held_out, data.held_out)), trained_contexts=packed(trained))
    if data.train:
        caveats = among("training", list(task.advice_on(data.train.windows, config)))
        data = replace(data, train=replace(data.train, caveats=caveats))
    found = [caveat for questions in (data.train, *data.held_out) if questions for caveat in questions.caveats]
    for warning in dict.fromkeys([*task.advice(config), *found]):
        log.warning("%s", warning)
    return data


def among(set_name: str, notes: Sequence[str]) -> list[str]:
    return [f"Among the {set_name} questions, {note}" for note in notes]


def loss_warning(held_out_loss: float, history: Sequence[Log], blind_loss: float) -> str | None:
    """Too high a rate leaves the loss huge, or wipes the weights out so that it settles at a blind guess's."""
    ratio = held_out_loss / blind_loss
    curve = [entry.tags["train_loss"] / blind_loss for entry in history if "train_loss" in entry.tags] or [ratio]
    lower = min(ratio, curve[-1])  # A high held-out loss alone may come from overfitting, or from other data.
    had_its_chance = min(curve) < _HAS_LEARNT or max(curve) > _FAR_WORSE or history[-1].step >= _STEPS_TO_LEARN
    if lower > _WORSE or (lower > _BLIND and (had_its_chance or ratio > _RUINED)):
        return (
            f"Training has failed: the held-out loss ends at {held_out_loss:.4g}, and a blind guess's is "
            f"{blind_loss:.3g}. Lower --learning_rate or lengthen the warmup, and check the labels."
        )
    return None
