"""Finds where a command starts: at step 0, at a checkpoint, or at a run that has finished. It runs on rank 0."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from squad_job.config.groups import ResumeSettings
from squad_job.errors import InputError, RunConflict
from squad_job.model.files.manifest import require_whole
from squad_job.model.files.record import RunRecord
from squad_job.model.files.tensors import WEIGHTS
from squad_job.model.source import Source
from squad_job.runs import migrate
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.identity import Action, Comparison, ResumeRules, compare_runs
from squad_job.runs.outputs import own_record
from squad_job.runs.replacing import damaged_files
from squad_job.runs.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Says where a command starts. With neither `finished` nor `checkpoint`, the run is new."""

    finished: RunRecord | None = None  # the output folder's record
    checkpoint: Checkpoint | None = None
    resumed_from: str | None = None  # the name that --resume_from_checkpoint has given, now or earlier


@dataclass(frozen=True)
class _SavedRun:
    """Holds the comparison of a checkpoint or an output folder with the command."""

    folder: Path
    found: Comparison
    advice: str  # for a refusal that accepting other data would lift


def find_start(record: RunRecord, rules: ResumeRules, run: Run, settings: ResumeSettings) -> Start:
    """Compares the command's record with the run's output folder and checkpoints, and refuses another run's."""
    if settings.restart:
        return Start()
    named, output_dir = settings.resume_from_checkpoint, run.paths.output_dir
    # By its name, as rotation may have removed the folder since, and the disk may be mounted elsewhere.
    named_id = Path(named).resolve().name if named else None
    output = own_record(run.paths)
    if named and output and Path(named).resolve() == output_dir.resolve():  # A finished run may have no checkpoint.
        named, named_id, rules = None, None, replace(rules, accepts_other_data=True)

    def compare(earlier: RunRecord, folder: Path) -> _SavedRun:
        earlier = migrate.upgraded_run_record(earlier, folder)
        is_accepted = rules.accepts_other_data or named_id not in (None, earlier.get("resumed_from"))
        found, if_accepted = (
            compare_runs(earlier, record, replace(rules, accepts_other_data=each)) for each in (is_accepted, True)
        )
        advice = migrate.advice_on_other_data(earlier, folder) if if_accepted.action is not found.action else ""
        return _SavedRun(folder, found, advice)

    if output.get("finished"):
        saved = compare(output, output_dir)
        if not (saved.found.action is Action.REFUSE and settings.overwrite_output_dir):
            _require_same_run(saved)
            has_checkpoints = bool(run.checkpoints.steps())
            is_meant = named_id in (None, output.get("resumed_from")) and not (rules.scores_again and has_checkpoints)
            if is_meant and _can_reuse_results(output, saved, has_checkpoints):
                return Start(finished=output)

    checkpoint = None if named else run.checkpoints.newest_undamaged()
    # The same command, run again, goes on from its own progress instead of going back to the named checkpoint.
    for own in run.checkpoints.undamaged() if named else ():
        if own.record.get("resumed_from") == named_id:
            checkpoint = own
            break
        _require_same_run(compare(own.record, own.folder))  # We would write over it.
    if checkpoint := checkpoint or _named_checkpoint(named):
        _require_same_run(saved := compare(checkpoint.record, checkpoint.folder))
        _prepare_resume(checkpoint, saved.found)
        return Start(checkpoint=checkpoint, resumed_from=named_id or checkpoint.record.get("resumed_from"))
    return Start()


def revision_to_keep(source: Source, run: Run) -> str | None:
    """Returns the Hub commit that the run began with, if the Hub's main branch has moved since."""
    newest = run.checkpoints.newest_unchecked()
    record = newest.record if newest else own_record(run.paths)
    if newest and record.get("base_model") != {"name": source.name, "revision": source.revision}:
        checked = run.checkpoints.newest_undamaged()
        record = checked.record if checked else {}
    base = record.get("base_model", {})
    return base["revision"] if base.get("name") == source.name and base["revision"] != source.revision else None


def log_finished_run(output: RunRecord, folder: Path, global_batch: int, precision: str) -> None:
    """Repeats a finished run's warnings, and warns if its results are from another batch size or precision."""
    for warning in (*output.get("training_warnings", ()), *chain(*output.get("score_warnings", {}).values())):
        log.warning("%s", warning)
    if global_batch != output["global_batch"] or precision not in ("auto", output["precision"]):
        log.warning(
            "These results are from a global batch of %d in %s, not from this command's batch and precision. For a new "
            "run, choose another --run_name.",
            *(output["global_batch"], output["precision"]),
        )
    log.info("This run has finished: see %s. To train again, pass --restart", folder)


def _can_reuse_results(output: RunRecord, saved: _SavedRun, has_checkpoints: bool) -> bool:
    """Tells whether a finished run's files and scores still hold. If not, its last checkpoint gives them again."""
    folder, found = saved.folder, saved.found
    lost = {name: f"{name} is {damage.value}" for name, damage in damaged_files(folder, output).items()}
    if has_checkpoints and (lost or found.action is Action.RESUME):
        if lost:
            log.warning("In %s, %s. It is exported again from the checkpoints", folder, ", ".join(lost.values()))
        return False
    preamble = f"The run in {folder} has finished and has no checkpoint left, but"
    if WEIGHTS in lost:
        raise RunConflict(f"{preamble} {lost[WEIGHTS]}. Restore it from a copy, or pass --restart to train again.")
    if found.action is Action.RESUME:
        raise RunConflict(
            f"{preamble} {'; '.join(found.new_scoring.values())}. To score its model, use the evaluate command; to "
            f"train again, pass --restart.{saved.advice}"
        )
    if lost:
        log.warning("In %s, %s, and no checkpoint is left to export again", folder, ", ".join(lost.values()))
    _warn_of_excused(found, "These are its results from then. To train on today's reading, pass --restart.")
    return True


def _named_checkpoint(named: str | None) -> Checkpoint | None:
    if not named:
        return None
    if not Path(named).is_dir():
        raise InputError(f"--resume_from_checkpoint {named} is not a folder. Give it a RUN-stepN.ckpt folder.")
    require_whole(Path(named))
    return Checkpoint.read(Path(named))


def _prepare_resume(checkpoint: Checkpoint, found: Comparison) -> None:
    if found.forgets_best:
        checkpoint.progress.forget_best()
        changes = "; ".join((found.new_scoring or found.excused).values())
        log.warning("Scoring has changed, so the best score so far is forgotten: %s", changes)
    _warn_of_excused(found, "It goes on with today's reading.")


def _warn_of_excused(found: Comparison, consequence: str) -> None:
    if found.excused:
        listed = "".join(f"\n  {line}" for line in found.excused.values())
        log.warning("An earlier release began this run, and its input now reads differently. %s%s", consequence, listed)


def _require_same_run(saved: _SavedRun) -> None:
    if saved.found.action is Action.REFUSE:
        listed = "".join(f"\n  {line}" for line in saved.found.conflicts.values())
        raise RunConflict(
            f"This is not the run that was saved in {saved.folder}:{listed}\nRestore the earlier values to resume it, "
            f"choose another --run_name for a new run, or pass --restart to discard it.{saved.advice}"
        )
