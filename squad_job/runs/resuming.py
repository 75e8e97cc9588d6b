"""Finds where a command starts: at step 0, at a checkpoint, or at a run that has finished. It runs on rank 0."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from squad_job.config.groups import ResumeSettings
from squad_job.errors import InputError, RunConflict
from squad_job.evaluation.verdict import log_by_set
from squad_job.model.files.manifest import require_whole
from squad_job.model.files.record import RunRecord
from squad_job.model.files.tensors import WEIGHTS
from squad_job.model.source import Source
from squad_job.runs import migrate
from squad_job.runs.checkpoints.folder import Checkpoint
from squad_job.runs.identity import Comparison, ResumeRules, compare_runs
from squad_job.runs.outputs import damaged_files, own_record
from squad_job.runs.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Says where a command starts. With neither `finished` nor `checkpoint`, the run is new."""

    finished: RunRecord | None = None  # the output folder's record
    checkpoint: Checkpoint | None = None
    resumed_from: str | None = None  # the name that --resume_from_checkpoint has given, now or earlier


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

    def compare(earlier: RunRecord, folder: Path, *, may_differ: bool = False) -> Comparison:
        """Compares the record in a folder with the command's, and refuses another run's unless it `may_differ`."""
        accepts = rules.accepts_other_data or named_id not in (None, earlier.get("resumed_from"))
        upgraded = migrate.upgraded_run_record(earlier, folder)
        found = compare_runs(upgraded, record, replace(rules, accepts_other_data=accepts))
        if found.conflicts and not may_differ:
            listed = "".join(f"\n  {line}" for line in found.conflicts.values())
            advice = migrate.advice_on_other_data(earlier, folder, found.conflicts)
            raise RunConflict(
                f"This is not the run that was saved in {folder}:{listed}\nRestore the earlier values to resume it, "
                f"choose another --run_name for a new run, or pass --restart to discard it.{advice}"
            )
        return found

    if output.get("finished"):
        found = compare(output, output_dir, may_differ=settings.overwrite_output_dir)
        has_checkpoints = bool(run.checkpoints.steps())
        is_meant = named_id in (None, output.get("resumed_from")) and not (rules.scores_again and has_checkpoints)
        if is_meant and not found.conflicts and _can_reuse_results(output, output_dir, found, has_checkpoints):
            return Start(finished=output)

    checkpoint = None if named else run.checkpoints.newest_undamaged()
    # The same command, run again, goes on from its own progress instead of going back to the named checkpoint.
    for own in run.checkpoints.undamaged() if named else ():
        if own.record.get("resumed_from") == named_id:
            checkpoint = own
            break
        compare(own.record, own.folder)  # It must be this run's, as we would write over it.
    if not (checkpoint := checkpoint or _named_checkpoint(named)):
        return Start()
    found = compare(checkpoint.record, checkpoint.folder)
    if found.forgets_best:
        checkpoint.progress.forget_best()
        changes = "; ".join((found.new_scoring or found.excused).values())
        log.warning("Scoring has changed, so the best score so far is forgotten: %s", changes)
    migrate.warn_of_excused("run", found.excused, "It goes on with today's reading.")
    return Start(checkpoint=checkpoint, resumed_from=named_id or checkpoint.record.get("resumed_from"))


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
    log_by_set(output.get("verdicts", {}))
    log.info("This run has finished: see %s. To train again, pass --restart", folder)


def _can_reuse_results(output: RunRecord, folder: Path, found: Comparison, has_checkpoints: bool) -> bool:
    """Tells whether a finished run's files and scores still hold. If not, its last checkpoint gives them again."""
    lost = damaged_files(folder, output)
    if has_checkpoints and (lost or found.new_scoring):
        if lost:
            log.warning("In %s, %s. It is exported again from the checkpoints", folder, ", ".join(lost.values()))
        return False
    preamble = f"The run in {folder} has finished and has no checkpoint left, but"
    if WEIGHTS in lost:
        raise RunConflict(f"{preamble} {lost[WEIGHTS]}. Restore it from a copy, or pass --restart to train again.")
    if found.new_scoring:
        raise RunConflict(
            f"{preamble} {'; '.join(found.new_scoring.values())}. To score its model, use the evaluate command; to "
            f"train again, pass --restart.{migrate.advice_on_other_data(output, folder, found.new_scoring)}"
        )
    if lost:
        log.warning("In %s, %s, and no checkpoint is left to export again", folder, ", ".join(lost.values()))
    consequence = "These are its results from then. To train on today's reading, pass --restart."
    migrate.warn_of_excused("run", found.excused, consequence)
    return True


def _named_checkpoint(named: str | None) -> Checkpoint | None:
    if not named:
        return None
    if not Path(named).is_dir():
        raise InputError(f"--resume_from_checkpoint {named} is not a folder. Give it a RUN-stepN.ckpt folder.")
    require_whole(Path(named))
    return Checkpoint.read(Path(named))
