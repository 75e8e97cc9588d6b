"""Finds the run that a command starts or continues."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from squad_job.config import Config
from squad_job.data.examples import digest_of
from squad_job.data.order import BatchSplit
from squad_job.data.reading.reader import Labels, ReadOptions, read_source
from squad_job.model.files.record import RECORD, RunRecord, read_record
from squad_job.runs.checkpoints.folder import Checkpoint, CheckpointFolder
from squad_job.runs.checkpoints.synced import checkpoints_of
from squad_job.runs.code_identity import CodeIdentity
from squad_job.runs.outputs import own_record
from squad_job.runs.paths import RunPaths, default_run_name, fold_name
from squad_job.runtime.files import fingerprint, list_folder

if TYPE_CHECKING:
    from squad_job.model.weights import Model

log = logging.getLogger(__name__)


def find_paths(
    config: Config, model_type: str, ranks: int, code: CodeIdentity, given_model: "Model | None"
) -> RunPaths:
    """Finds the paths of the run that a command starts or continues.

    The default name depends on one rank's share of the batch, so that a resume on fewer ranks keeps its name. A user
    who changes the ranks and the batch size together, to keep the global batch, means the same run too. Such a
    command takes over an unfinished run that was begun with another share.
    """
    paths_of = partial(RunPaths.of, config, model_type)
    given_name = config.run_name or _name_for_callers_parts(config, paths_of, code, given_model)
    own = paths_of(given_name or default_run_name(config))
    has_begun = any(checkpoints_of(each).steps() for each in (own, _first_fold_of(own)))
    if given_name or has_begun or _record_in(own.output_dir).get("run_name") == own.run_name:
        return own
    # A run whose window followed its data was named before that, but its run_config.json gives the longer window.
    default_window = paths_of(default_run_name(replace(config, max_seq_length=Config.max_seq_length)))
    if stored_record(default_window).get("default_name") == own.run_name:
        return default_window
    global_batch = BatchSplit.of(config, ranks).global_batch
    for share in (share for share in range(1, global_batch + 1) if global_batch % share == 0):
        name = default_run_name(replace(config, **BatchSplit(1, share, 1).as_settings))
        other = paths_of(name)
        last = checkpoints_of(other).newest_unchecked()
        checkpoint = last or checkpoints_of(_first_fold_of(other)).newest_unchecked()
        if checkpoint and checkpoint.progress.global_batch == global_batch:
            records = checkpoint.record, _record_in(other.output_dir)
            was_taken_over = any(each.get("default_name") == own.run_name for each in records)
            has_finished = _has_finished(last) if last else own_record(other).get("finished")
            if was_taken_over or not (config.restart or has_finished):
                log.info("The run %s has these settings and this global batch, so this command continues it", name)
                return other
    return own


def _first_fold_of(paths: RunPaths) -> RunPaths:
    """Returns paths at which to look for the checkpoints of a run with --folds, before it has any of its own."""
    return replace(paths, run_name=fold_name(paths.run_name, 1))


def point_to_unfinished_sibling(own: RunPaths) -> None:
    """Logs a run of this model and data under another hash, which a moved folder is enough to cause."""
    for name in _runs_beginning_with(own.run_name.rpartition("-")[0], own):
        checkpoint = CheckpointFolder(own.checkpoint_dir, name).newest_unchecked()
        if checkpoint and not _has_finished(checkpoint):
            log.info("This is a new run. To continue the unfinished %s, pass that name as --run_name", name)
            return


def stored_record(paths: RunPaths, named_checkpoint: str | None = None) -> RunRecord:
    """Returns the record that a command at these paths would go on from, or nothing for a new run."""
    checkpoint = checkpoints_of(paths).newest_unchecked()
    record = checkpoint.record if checkpoint else own_record(paths)
    return record or (_record_in(Path(named_checkpoint)) if named_checkpoint else {})


def _runs_beginning_with(stem: str, paths: RunPaths) -> list[str]:
    """Lists the runs near these paths whose names are the stem and a hash."""
    names = [path.name.rpartition("-step")[0] for path in list_folder(paths.checkpoint_dir)]
    names += [path.name for path in list_folder(paths.output_dir.parent)]
    names.append(_record_in(paths.output_dir).get("run_name", ""))
    return [name for name in dict.fromkeys(names) if name.rpartition("-")[0] == stem]


def _name_for_callers_parts(
    config: Config, paths_of: Callable[[str], RunPaths], code: CodeIdentity, given_model: "Model | None"
) -> str | None:
    """Returns the default name with a hash of what a Python caller has supplied, or None if it supplied nothing."""
    overrides, supplied = code.overrides, {}
    if overrides.callbacks:  # One may stop the run early.
        supplied["callbacks"] = " ".join(type(callback).__qualname__ for callback in overrides.callbacks)
    if given_model:
        supplied["model"] = given_model.digest()
    if overrides.train_examples is not None:
        options = ReadOptions.of(config, Labels.SCORING)
        supplied["examples"] = digest_of(read_source(overrides.train_examples, options, "train_examples").examples)
        config = replace(config, train_file=("examples",))
    if not (supplied or code.evidence):
        return None
    stem = default_run_name(config)

    def name_with(known: CodeIdentity) -> str:
        return f"{stem}-{fingerprint(supplied | {name: known.labels[name] for name in known.evidence})[:8]}"

    # The same code may have another label in a stored run, as after it was probed on another processor.
    for name in _runs_beginning_with(stem, paths_of(name_with(code))):
        if name == name_with(code.as_recorded(stored_record(paths_of(name)))):
            return name
    return name_with(code)


def _has_finished(checkpoint: Checkpoint) -> bool:
    """Tells whether the checkpoint's run has finished, by the output folder that its record names."""
    output_dir = checkpoint.record.get("output_dir")
    return bool(output_dir and _record_in(Path(output_dir)).get("finished"))


def _record_in(output_dir: Path) -> RunRecord:
    return read_record(output_dir / RECORD)
