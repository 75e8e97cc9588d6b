"""Checks that an output folder is this run's, and moves files into it so that a kill corrupts none."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.groups import PathSettings
from squad_job.config.paths import (
    SQUAD_FOLDER,
    TFDS_FOLDER,
    cache_dir_of,
    prefix_of,
    private_sibling,
    require_writable_cache,
    without_hashes,
    write_settings,
)
from squad_job.errors import InputError, RunConflict
from squad_job.model.files.finding import has_weights
from squad_job.model.files.record import CARD, RECORD, RUN_CONFIG, RunRecord, public_record, read_record, write_record
from squad_job.model.files.tensors import WEIGHTS
from squad_job.model.source import Source
from squad_job.runs import migrate
from squad_job.runs.paths import RunPaths
from squad_job.runs.replacing import earlier_record, is_leftover, is_ours, replace_model, set_changed_weights_aside
from squad_job.runs.run import Run
from squad_job.runtime.files import (
    PARTIAL,
    STAGING,
    checksum_of,
    list_folder,
    move_files,
    names_under,
    remove_partials,
    require_writable,
    staging_folder,
)

log = logging.getLogger(__name__)


def own_record(paths: RunPaths) -> RunRecord:
    """Returns the output folder's record, unless it is another run's or has lost the hashes of its data."""
    record = read_record(paths.output_dir / RECORD)
    return record if record.get("run_name") == paths.run_name and not _lacks_private_part(record) else {}


def require_usable_folders(run: Run, settings: Config) -> None:
    paths, checkpoints = run.paths, run.checkpoints
    for flag in ("output_dir", "checkpoint_dir", "logging_dir"):
        require_writable(getattr(paths, flag), f"--{flag}" if getattr(settings, flag) else "--fsx_prefix")
    replaced = [folder.resolve() for folder in (paths.output_dir, *map(checkpoints.path, checkpoints.steps()))]
    for flag, name in [("model", settings.model_name_or_path), *(("teacher", name) for name in settings.teacher)]:
        if Path(name).resolve() in replaced:
            raise RunConflict(
                f"This run would write over --{flag} {name}, which it needs in order to resume. Choose another "
                "--output_dir or --run_name."
            )
    if public := _public_record_of(paths):
        _require_checkpoint_of(public, run, settings)
    else:
        _require_no_foreign_files(paths, settings)
    require_writable_cache(settings)


def begin_run(run: Run, *, restart: bool) -> None:
    """Marks earlier outputs as unfinished, and applies --restart. Call it only once every check has passed."""
    paths = run.paths
    run.lock.require_not_taken_over()
    if earlier := own_record(paths):
        if earlier.get("finished"):
            _keep_other_weights(paths.output_dir, earlier)
        write_record(paths.output_dir, earlier | {"finished": False})
    if restart:
        run.checkpoints.discard_all()


@contextmanager
def publishing_run(run: Run, record: RunRecord, settings: PathSettings) -> Iterator[Path]:
    """Yields a folder to write a run's outputs to.

    The output folder may be a mount point or hold the user's files, so it cannot be swapped whole. Instead nothing
    moves until all is on the disk, config.json (which makes the folder loadable) follows the weights, and the record
    says "finished" last.
    """
    paths, lock, folder = run.paths, run.lock, run.paths.output_dir
    lock.require_held()
    public = _public_record_of(paths)
    # Other files that have come since the start are no reason to withhold the model.
    if (folder / RECORD).exists() and not public:
        _require_no_foreign_files(paths, settings)
    with staging_folder(folder) as staging:
        yield staging
        write_settings(staging / RUN_CONFIG, record["settings"])
        lock.require_not_taken_over()
        weights: RunRecord = {"weights_checksum": checksum_of(staging / WEIGHTS)}
        is_same_model = _weights_checksum_in(folder) == weights["weights_checksum"]
        if public and not (settings.restart or settings.overwrite_output_dir):
            _keep_other_weights(folder, weights)
        written = replace_model(folder, staging, record | {"finished": False}, is_same_model=is_same_model)
        write_record(
            folder, record | weights | {"finished": True, "files": written.names, "checksums": written.checksums}
        )
    log.info("The model and its results are in %s", folder)


@contextmanager
def publishing_results(folder: Path) -> Iterator[Path]:
    """Yields a folder to write result files to. They replace those of the same sets once all are written."""
    scratch = folder / f"eval_staging{PARTIAL}"  # What a kill leaves under this name is not uploaded.
    try:
        with staging_folder(scratch) as staging:
            yield staging
            names = sorted(names_under(staging), key=lambda name: name.endswith("_results.json"))
            for name in names:
                if name.endswith("_nbest_predictions.json"):
                    (folder / name.replace("_nbest_predictions.", "_null_odds.")).unlink(missing_ok=True)
            move_files(staging, names, folder)
    finally:
        with suppress(OSError):  # Another job may be writing there.
            scratch.rmdir()
    log.info("The results are in %s", folder)


def publish_model(folder: Path, record: RunRecord, write_model: Callable[[Path], None]) -> None:
    """Writes a model outside any run, for `Trainer.save_model`."""
    require_writable(folder, "save_model")
    if "run_name" in read_record(folder / RECORD):
        raise InputError(f"{folder} holds a run's own model, with its scores. Save this one to another folder.")
    remove_partials(folder, STAGING)
    with staging_folder(folder) as staging:
        write_model(staging)
        write_settings(staging / RUN_CONFIG, record["settings"])
        checksum = checksum_of(staging / WEIGHTS)
        is_same_model = _weights_checksum_in(folder) == checksum
        replace_model(folder, staging, record | {"weights_checksum": checksum}, is_same_model=is_same_model)


def _weights_checksum_in(folder: Path) -> int | None:
    """Returns the checksum of the weights that the folder's results are of, even if they have been damaged since."""
    recorded, path = earlier_record(folder).get("weights_checksum"), folder / WEIGHTS
    return checksum_of(path) if recorded is None and path.is_file() else recorded


def _keep_other_weights(folder: Path, record: RunRecord) -> None:
    if kept := set_changed_weights_aside(folder, record):
        log.warning("%s is not what this run exported, so it is kept as %s", WEIGHTS, kept)


def _lacks_private_part(record: RunRecord) -> bool:
    return "course" in record and "sha256" not in record["course"].get("training data", {})


def _public_record_of(paths: RunPaths) -> RunRecord:
    """Returns a record that has only its public part, as after a download, if it may be this run's."""
    record = read_record(paths.output_dir / RECORD)
    may_be_own = _lacks_private_part(record) and record.get("run_name") == without_hashes(paths.run_name)
    return record if may_be_own else {}


def _require_checkpoint_of(public: RunRecord, run: Run, settings: PathSettings) -> None:
    """Refuses a folder with only a public record, unless a checkpoint shows that it is from this command's run."""
    if settings.overwrite_output_dir or (settings.restart and public["run_name"] == run.paths.run_name):
        return
    checkpoint = None if settings.restart else run.checkpoints.newest_unchecked()
    if not checkpoint or public_record(checkpoint.record)["course"] != public["course"]:
        folder = run.paths.output_dir
        raise RunConflict(
            f"--output_dir {folder} holds a trained model, but neither its {private_sibling(folder / RECORD).name} "
            "nor a checkpoint shows that it is from this command's data and settings. To score it, use the evaluate "
            "command. To train again, choose another folder, or pass --restart --overwrite_output_dir."
        )


def _require_no_foreign_files(paths: RunPaths, settings: PathSettings) -> None:
    """Refuses an output folder that holds other files. A kill's leftovers and the job's own folders do not count."""
    if settings.overwrite_output_dir or own_record(paths):
        return
    inputs = [cache_dir_of(settings), *(prefix_of(settings) / name for name in (SQUAD_FOLDER, TFDS_FOLDER))]
    own = [path.resolve() for path in (paths.checkpoint_dir, paths.logging_dir, *inputs)]
    for path in list_folder(paths.output_dir):
        if paths.output_dir.resolve() in own:
            is_foreign = bool(is_ours(path.name)) or path.name in (RECORD, CARD)
        else:
            leads_to_own = any(place.is_relative_to(path.resolve()) for place in own)
            is_foreign = not (leads_to_own or is_leftover(path))
        if is_foreign:
            other = None if settings.run_name else read_record(paths.output_dir / RECORD).get("run_name")
            why = f" They are from {other}: with another model, data or settings, this is a new run." if other else ""
            raise RunConflict(
                f"--output_dir {paths.output_dir} holds files that are not from the run {paths.run_name}, such as "
                f"{path.name}.{why} Choose another folder, or pass --overwrite_output_dir, which replaces only the "
                "kinds of file that this job writes."
            )


def require_folder_for_onnx(folder: Path, *, overwrite: bool) -> None:
    require_writable(folder, "--output_dir")
    if has_weights(folder):
        raise InputError(f"--output_dir {folder} holds a model's weights. Give the export a folder of its own.")
    others = [path.name for path in list_folder(folder) if not is_leftover(path)]
    if others and not overwrite and "onnx" not in read_record(folder / RECORD):
        raise InputError(
            f"--output_dir {folder} holds files that are not from an export, such as {others[0]}. Choose another "
            "folder, or pass --overwrite_output_dir, which replaces only the kinds of file that this job writes."
        )


def onnx_record(source: Source, settings: dict[str, Any], figures: dict[str, Any]) -> RunRecord:
    """Returns the export's record. It has no `run_name`, so that no run takes the folder for its output."""
    about = {"of": source.name, "run_name": source.record.get("run_name"), "longest_window": source.longest_window}
    carried: RunRecord = {"results": source.record["results"]} if "results" in source.record else {}
    digest = source.files.digest() if source.files else None
    return carried | {"onnx": about | figures, "model_sha256": digest, "settings": settings}


@contextmanager
def publishing_onnx(folder: Path) -> Iterator[tuple[Path, RunRecord]]:
    """Yields a folder and a record to fill, which then replace any earlier export."""
    record: RunRecord = {}
    remove_partials(folder, STAGING)
    with staging_folder(folder) as staging:
        yield staging, record
        replace_model(folder, staging, record, is_same_model=_is_same_export(earlier_record(folder), record))


def _is_same_export(earlier: RunRecord, record: RunRecord) -> bool:
    """Compares two exports by precision and source model, as two conversions may name their nodes differently."""
    if earlier.get("onnx", {}).get("precision") != record["onnx"]["precision"]:
        return False
    if "model_sha256" in earlier:
        return earlier["model_sha256"] == record["model_sha256"]
    return migrate.is_export_of_same_model(earlier, record)
