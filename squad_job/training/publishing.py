"""Writes a finished run's model, scores, report and card. It runs on rank 0."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from squad_job.data.question_sets import QuestionSets
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.results import (
    combined,
    fit_calibration,
    intervals_of,
    log_scores,
    seen_counts,
    warnings_of,
    write_sets,
)
from squad_job.evaluation.score_sheet import direction_of
from squad_job.evaluation.verdict import FAILED, against_start, log_by_set
from squad_job.inference.calibrations import calibration_at, with_span_threshold
from squad_job.model.files.record import CALIBRATION, CARD, RunRecord
from squad_job.runs.card.writing import model_card
from squad_job.runs.checkpoints.progress import Log
from squad_job.runs.outputs import own_record, publishing_run
from squad_job.runs.overrides import UserOverrides
from squad_job.runs.resuming import Start
from squad_job.runs.run import Run
from squad_job.runs.scoring import origins_in_training
from squad_job.runtime.files import write_json, write_text
from squad_job.tasks.base import Task
from squad_job.training.evaluation import Evaluation
from squad_job.training.loop import Job
from squad_job.training.state import TrainState

log = logging.getLogger(__name__)

# Losses, as multiples of a blind guess's.
_HAS_LEARNT, _BLIND, _WORSE, _FAR_WORSE, _RUINED = 0.8, 0.97, 1.2, 1.5, 3
_STEPS_TO_LEARN = 200
_ENOUGH_SCORED = 100  # questions, for an interval of about 15 points


class Published(NamedTuple):
    scores: dict[str, float]
    calibration: Calibration | None
    changes: dict[str, Any]  # by set: the comparison with the starting model, if that could answer


def publish(job: Job, evaluation: Evaluation, exported_step: int, given: UserOverrides) -> Published:
    """Fills the output folder."""
    state, results = job.state, evaluation.results()
    settings, training = state.settings, _training_results(state, exported_step)
    changes = {name: against_start(before, results[name].sheet) for name, before in job.before.items()}
    verdicts = {name: each["verdict"] for name, each in changes.items()}
    record = state.saver.record | _final_facts(state, evaluation, job.data) | {"verdicts": verdicts}
    has_own_examples = given.eval_examples is not None or (
        given.train_examples is not None and not settings.validation_file
    )
    origin_of = origins_in_training(record, settings, has_own_examples=has_own_examples)
    first = next(iter(results.values()))
    calibration = first.calibration or fit_calibration(results, origin_of)
    with publishing_run(state.run, record, settings) as folder:
        state.exporter.snapshot()(folder)
        state.trainable.write_extras(folder)
        if calibration:
            calibration.write(folder / CALIBRATION)
        write_sets(results, folder, origin_of, calibration, verdicts)
        write_json(folder / "train_results.json", training | _against_start_entries(changes))
        write_text(folder / CARD, model_card(record, training, evaluation.task, first.examples))
    return Published(record["results"], calibration, changes)


def _against_start_entries(changes: dict[str, Any]) -> dict[str, Any]:
    """Names the first set's comparison `against_start`, and each named set's NAME_against_start."""
    return combined({name: {"against_start": each} for name, each in changes.items()}) if changes else {}


def log_verdicts(published: Published, folds_advice: str | None) -> None:
    """Logs whether training helped on each set. If the first set cannot tell, it says how to score more questions."""
    changes, scored = published.changes, published.scores["total"]
    log_by_set({name: change["verdict"] for name, change in changes.items()})
    if not (first := next(iter(changes.values()), None)):
        log.info("The starting model could not answer questions, so there is no score from before training")
    if first and direction_of(first) < 0:
        log.info("Keep the starting model, or train again with a lower --learning_rate, and check the labels")
    elif folds_advice and (not direction_of(first) if first else scored < _ENOUGH_SCORED):
        log.info("%s", folds_advice)


def calibration_to_keep(run: Run, start: Start, task: Task) -> Calibration | None:
    """Returns the calibration of a finished run that is only scored or written again."""
    record = own_record(run.paths)
    if not (start.checkpoint and record.get("finished")) or start.resumed_from != record.get("resumed_from"):
        return None
    found, asked = calibration_at(run.paths.output_dir / CALIBRATION, task.name), task.settings.span_threshold
    return with_span_threshold(found, asked) if found and asked is not None else found


def _training_results(state: TrainState, exported_step: int) -> dict[str, Any]:
    """Returns the content of `train_results.json`."""
    progress, step = state.progress, state.train_step
    return {
        "steps": progress.step,
        "exported_step": exported_step,
        "train_loss": progress.loss_sum / max(progress.loss_terms, 1),
        "train_runtime": progress.runtime,
        **state.throughput.summary(),
        "ranks": step.split.ranks,
        "rank_changes": len(progress.rank_changes),
        "ranks_left": sum(len(change["left"]) for change in progress.rank_changes),
        "ranks_joined": sum(len(change["joined"]) for change in progress.rank_changes),
        "rank_change_seconds": sum(change["seconds"] for change in progress.rank_changes),
        "batching": step.execution.batching,
        "global_batch": progress.global_batch,
        "precision": progress.precision,
    }


def _final_facts(state: TrainState, evaluation: Evaluation, data: QuestionSets) -> RunRecord:
    """Returns the scores and their warnings, for the run's record, and logs the warnings that are new."""
    progress, task, results = state.progress, evaluation.task, evaluation.results()
    log_scores(results)
    loss = None if task.compute_loss else evaluation.validation_tags().get("val_loss")  # Its scale is unknown.
    blind_loss = task.blind_loss(data.held_out[0].windows)
    if failure := None if loss is None else loss_warning(loss, progress.history, blind_loss):
        log.warning("%s", failure)
    return {
        "global_batch": progress.global_batch,
        "precision": progress.precision,
        "results": combined({name: each.scores for name, each in results.items()}),
        "intervals": intervals_of(results),
        "cross_validated": list(results) if state.settings.folds else [],
        "score_warnings": warnings_of(results),
        "training_warnings": [*filter(None, [failure]), *(data.train.caveats if data.train else ())],
        "seen_questions": seen_counts(results),
    }


def loss_warning(held_out_loss: float, history: Sequence[Log], blind_loss: float) -> str | None:
    """Returns a warning if training has failed, which it judges against the loss of a uniform guess.

    Too high a rate leaves the loss huge, or wipes the weights out so that it settles at that of the guess.
    """
    ratio = held_out_loss / blind_loss
    curve = [entry.tags["train_loss"] / blind_loss for entry in history if "train_loss" in entry.tags] or [ratio]
    lower = min(ratio, curve[-1])  # A high held-out loss alone may come from overfitting, or from other data.
    had_its_chance = min(curve) < _HAS_LEARNT or max(curve) > _FAR_WORSE or history[-1].step >= _STEPS_TO_LEARN
    if (
        lower > _WORSE
        or (curve[-1] > _RUINED and ratio > _HAS_LEARNT)
        or (lower > _BLIND and (had_its_chance or ratio > _RUINED))
    ):
        return (
            f"{FAILED}: the held-out loss ends at {held_out_loss:.4g}, and a blind guess's is "
            f"{blind_loss:.3g}. Lower --learning_rate or lengthen the warmup, and check the labels."
        )
    return None
