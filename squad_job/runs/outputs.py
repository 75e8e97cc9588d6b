"""Checks that an output folder is this run's, and replaces its files so that neither a kill nor a rerun loses any."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from squad_job.config import Config
from squad_job.config.groups import InputSettings, PathSettings
from squad_job.config.paths import (
    private_sibling,
    require_writable_cache,
    without_hashes,
    without_path_fields,
    write_settings,
)
from squad_job.data.selection import data_files
from squad_job.errors import InputError, RunConflict
from squad_job.model.files.finding import ONNX, has_weights
from squad_job.model.files.record import (
    CALIBRATION,
    CARD,
    RECORD,
    RUN_CONFIG,
    RunRecord,
    public_record,
    read_record,
    write_record,
)
from squad_job.model.files.tensors import WEIGHTS, read_metadata
from squad_job.model.files.tokenizers import CONFIG, TOKENIZER_CONFIG, TOKENIZER_FILES
from squad_job.model.source import Source
from squad_job.runs import migrate
from squad_job.runs.card.merging import merged_card
from squad_job.runs.paths import RunPaths, input_folders
from squad_job.runs.run import Run
from squad_job.runs.sheets import is_a_sheet, place_sheet, remove_stale_sheets
from squad_job.runtime.files import (
    PARTIAL,
    STAGING,
    checksum_of,
    list_folder,
    move_files,
    names_under,
    read_json,
    remove_partials,
    require_writable,
    staging_folder,
    write_json,
)

log = logging.getLogger(__name__)

_CHANGED = "damaged or replaced"
_EARLIER = "eval_earlier"  # The manual's upload command leaves it out.
_TRAIN_RESULTS = "train_results.json"
_RESULT = re.compile(
    r"(?:eval|generated)(_.+?)??_(?:results\.json|marks\.json|(?:nbest_)?predictions\.jsonl?|null_odds\.json|report\.html)"
)
_CALIBRATION_FILES = (CALIBRATION, private_sibling(Path(CALIBRATION)).name)
# What the job may write. A stale one, left beside another model, would mislead. A run may delete these, so the
# list is narrower than `_RESULT`.
_is_ours = re.compile(
    "|".join(map(re.escape, (*TOKENIZER_FILES, WEIGHTS, _TRAIN_RESULTS)))
    + r"|generation_config\.json|(eval_private_)?(run_config|calibration)\.json"
    r"|eval(_.+)?_(results\.json|marks\.json|predictions\.json|null_odds\.json|report\.html)"
    r"|generated(_.+)?_predictions\.jsonl|adapter/adapter_(config\.json|model\.safetensors)"
).fullmatch


def own_record(paths: RunPaths) -> RunRecord:
    """Returns the output folder's record, unless it is another run's or has lost the hashes of its data."""
    record = read_record(paths.output_dir / RECORD)
    return record if record.get("run_name") == paths.run_name and not _lacks_private_part(record) else {}


def require_usable_folders(run: Run, settings: Config) -> None:
    """Refuses folders that cannot be written to, or in which the run would write over what is not its own."""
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
    own = [path.resolve() for path in (paths.checkpoint_dir, paths.logging_dir, *input_folders(settings))]
    for path in list_folder(paths.output_dir):
        if paths.output_dir.resolve() in own:
            is_foreign = bool(_is_ours(path.name)) or path.name in (RECORD, CARD)
        else:
            leads_to_own = any(place.is_relative_to(path.resolve()) for place in own)
            is_foreign = not (leads_to_own or _is_leftover(path))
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
    others = [path.name for path in list_folder(folder) if not _is_leftover(path)]
    if others and not overwrite and "onnx" not in read_record(folder / RECORD):
        raise InputError(
            f"--output_dir {folder} holds files that are not from an export, such as {others[0]}. Choose another "
            "folder, or pass --overwrite_output_dir, which replaces only the kinds of file that this job writes."
        )


def _is_leftover(path: Path) -> bool:
    """Returns whether a kill or the file system has left this behind, so that it is nobody's."""
    return path.name.endswith(PARTIAL) or path.name in ("lost+found", private_sibling(Path(RECORD)).name)


def begin_run(run: Run, *, restart: bool) -> None:
    """Marks earlier outputs as unfinished, and applies --restart. Call it only once every check has passed."""
    paths = run.paths
    run.lock.require_not_taken_over()
    if earlier := own_record(paths):
        if earlier.get("finished"):
            _set_changed_weights_aside(paths.output_dir, earlier)
        write_record(paths.output_dir, earlier | {"finished": False})
    if restart:
        run.checkpoints.discard_all()


@contextmanager
def publishing_run(run: Run, record: RunRecord, settings: InputSettings) -> Iterator[Path]:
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
            _set_changed_weights_aside(folder, weights)
        unfinished: RunRecord = record | {"finished": False}
        written = _replace_model(folder, staging, unfinished, data_files(settings), is_same_model=is_same_model)
        write_record(folder, record | weights | {"finished": True} | written)
    log.info("The model and its results are in %s", folder)


@contextmanager
def publishing_results(folder: Path, inputs: Collection[str] = ()) -> Iterator[Path]:
    """Yields a folder to write result files to. They replace those of the same sets once all are written."""
    scratch = folder / f"eval_staging{PARTIAL}"  # What a kill leaves under this name is not uploaded.
    try:
        with staging_folder(scratch) as staging:
            yield staging
            _place_sheets(staging, folder, inputs)
            names = sorted(names_under(staging), key=lambda name: name.endswith("_results.json"))
            for name in names:
                if name.endswith("_nbest_predictions.json"):
                    (folder / name.replace("_nbest_predictions.", "_null_odds.")).unlink(missing_ok=True)
            move_files(staging, names, folder)
    finally:
        with suppress(OSError):  # Another job may be writing there.
            scratch.rmdir()
    log.info("The results are in %s", folder)


def _place_sheets(staging: Path, folder: Path, inputs: Collection[str]) -> None:
    """Moves the review sheets in. They are the user's to edit, move or delete, so no record lists them."""
    for name in filter(is_a_sheet, names_under(staging)):
        place_sheet(staging / name, folder, inputs)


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
        _replace_model(folder, staging, record | {"weights_checksum": checksum}, is_same_model=is_same_model)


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
        # Their files cannot be compared, as two conversions of one model may name their nodes differently.
        is_same_model = migrate.is_same_export(_earlier_record(folder), record)
        _replace_model(folder, staging, record, is_same_model=is_same_model)


def _earlier_record(folder: Path) -> RunRecord:
    """Returns the folder's record, or nothing if it is unreadable, as --overwrite_output_dir may replace that."""
    with suppress(InputError):
        return read_record(folder / RECORD)
    return {}


def _weights_checksum_in(folder: Path) -> int | None:
    """Returns the checksum of the weights that the folder's results are of, even if they have been damaged since."""
    recorded, path = _earlier_record(folder).get("weights_checksum"), folder / WEIGHTS
    return checksum_of(path) if recorded is None and path.is_file() else recorded


def _replace_model(
    folder: Path, staging: Path, record: RunRecord, inputs: Collection[str] = (), *, is_same_model: bool
) -> RunRecord:
    """Moves the staged files in, with their record. Returns their names and checksums, as a record's entries.

    config.json, which makes the folder loadable, is removed first. It comes back after the weights, before the results.
    """
    for path in (staging / name for name in (CONFIG, TOKENIZER_CONFIG)):
        if (public := without_path_fields(fields := read_json(path))) != fields:
            write_json(path, public)
    _merge_card(folder / CARD, staging / CARD, is_same_model)
    names = [name for name in names_under(staging) if not is_a_sheet(name)]
    names.sort(key=lambda name: (name.endswith("_results.json"), name == CONFIG))
    checksums = {name: checksum_of(staging / name) for name in names if name not in (CARD, WEIGHTS, _TRAIN_RESULTS)}
    _remove_earlier_files(folder, checksums, is_same_model)
    migrate.clean_calibration(folder / CALIBRATION)
    write_record(folder, record | {"checksums": checksums})
    move_files(staging, names, folder)
    _place_sheets(staging, folder, inputs)
    remove_stale_sheets(folder, inputs)
    return {"files": names, "checksums": checksums}


def _merge_card(earlier: Path, staged: Path, is_same_model: bool) -> None:
    """Gives the staged card the user's edits. If no card is staged, an earlier model's is cut down to those."""
    if not earlier.is_file() or (is_same_model and not staged.exists()):
        return
    old, new = (
        each.read_bytes().decode(errors="surrogateescape") if each.exists() else "" for each in (earlier, staged)
    )
    if merged := merged_card(old, new, is_same_model=is_same_model):
        staged.write_bytes(merged.encode(errors="surrogateescape"))
    else:
        earlier.unlink()


def _remove_earlier_files(folder: Path, staged: dict[str, int], is_same_model: bool) -> None:
    """Deletes the earlier model's files, but leaves its own weights to be replaced. The user's are set aside."""
    earlier = _earlier_record(folder)
    found = [str(path.relative_to(folder)) for path in (*list_folder(folder), *list_folder(folder / "adapter"))]
    has_export = "onnx" in earlier or ONNX in staged  # An ONNX file that the user has made stays.
    names = [name for name in found if (_is_ours(name) and name != WEIGHTS) or (name == ONNX and has_export)]
    if WEIGHTS in found and not is_same_model and _are_users_weights(folder, earlier):
        names.append(WEIGHTS)
    names = [name for name in names if not (is_same_model and _is_still_valid(name, earlier, staged))]
    aside = next(path for number in count(1) if not (path := folder / _EARLIER / str(number)).exists())
    users = [name for name in names if not _is_disposable(folder, name, earlier, staged)]
    # A set's files are of use only together.
    users += [name for name in names if _set_of(name) in {_set_of(each) for each in users} - {None}]
    for name in sorted(names, key=CONFIG.__ne__):
        if name in users:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).replace(aside / name)
        else:
            (folder / name).unlink()
    if users:
        log.warning(
            "These files are out of date or replaced, and are kept in %s: %s", aside, " ".join(names_under(aside))
        )


def _are_users_weights(folder: Path, earlier: RunRecord) -> bool:
    """Tells whether the user put the weights there. A run has already set aside any changed weights of its own."""
    saved = None if "run_name" in earlier else earlier.get("weights_checksum")
    return not earlier or (saved is not None and saved != checksum_of(folder / WEIGHTS))


def _is_still_valid(name: str, earlier: RunRecord, staged: dict[str, int]) -> bool:
    """Returns whether a file stays beside an unchanged model: nothing replaces it, and it is still true."""
    if name in _CALIBRATION_FILES:
        return CALIBRATION not in staged
    if (set_name := _set_of(name)) is not None:
        return set_name not in map(_set_of, staged) and name not in earlier.get("files", ())
    return name == "generation_config.json" and name not in staged


def _set_of(name: str) -> str | None:
    """Names the evaluation set that a file has results of: "" for the unnamed one, and None for any other file."""
    found = _RESULT.fullmatch(name)
    return (found[1] or "") if found else None


def _is_disposable(folder: Path, name: str, earlier: RunRecord, staged: dict[str, int]) -> bool:
    """Returns whether the job wrote the file as it is. Without checksums, only a model's weights count as such."""
    if name == WEIGHTS:
        return False
    if earlier and (name == _TRAIN_RESULTS or ("checksums" not in earlier and name.endswith((".safetensors", ONNX)))):
        return True
    path = folder / name
    return path.is_file() and checksum_of(path) in (earlier.get("checksums", {}).get(name), staged.get(name))


def damaged_files(folder: Path, record: RunRecord) -> dict[str, str]:
    """Says what is wrong with each of a finished run's files that is no longer as it was written."""
    return {name: f"{name} is {damage}" for name in record["files"] if (damage := _damage_to(folder / name, record))}


def _set_changed_weights_aside(folder: Path, record: RunRecord) -> None:
    """Renames weights that have changed but still load, as they may be the user's work."""
    path = folder / WEIGHTS
    if _damage_to(path, record) == _CHANGED:
        kept = path.replace(folder / f"{WEIGHTS}.changed-{checksum_of(path):08x}")
        log.warning("%s is not what this run exported, so it is kept as %s", WEIGHTS, kept)


def _damage_to(path: Path, record: RunRecord) -> str | None:
    if not path.is_file():
        return "missing"
    try:
        if path.suffix == ".json":
            read_json(path)
        elif path.suffix == ".safetensors":
            read_metadata(path)  # It checks the file's length too.
    except (InputError, OSError, SafetensorError):
        return "damaged"
    is_changed = path.name == WEIGHTS and record.get("weights_checksum") not in (None, checksum_of(path))
    return _CHANGED if is_changed else None
