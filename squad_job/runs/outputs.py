"""The output folder: whose it is, and how files enter it whole."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from squad_job.config import Config
from squad_job.config.groups import PathSettings
from squad_job.config.paths import SQUAD_FOLDER, TFDS_FOLDER, cache_dir_of, prefix_of, require_writable_cache
from squad_job.errors import InputError, RunConflict
from squad_job.model.files.finding import ONNX
from squad_job.model.files.record import CALIBRATION, CARD, RECORD, RUN_CONFIG, read_record, write_record
from squad_job.model.files.tensors import WEIGHTS
from squad_job.runs.damage import set_changed_weights_aside
from squad_job.runs.paths import RunPaths
from squad_job.runtime.files import (
    PARTIAL,
    checksum_of,
    list_folder,
    move_files,
    names_under,
    require_writable,
    staging_folder,
    write_json,
)

if TYPE_CHECKING:  # It imports TensorFlow, which an ONNX export's results do without.
    from squad_job.runs.run import Run

log = logging.getLogger(__name__)

# What a run may write. A stale one, left beside another run's model, would mislead.
is_ours = re.compile(
    r"config\.json|model\.safetensors|tokenizer(_config)?\.json|special_tokens_map\.json|added_tokens\.json"
    r"|vocab\.(txt|json)|merges\.txt|spiece\.model|sentencepiece\.bpe\.model|train_results\.json|run_config\.json"
    r"|calibration\.json|eval(_.+)?_(results\.json|marks\.json|predictions\.json|null_odds\.json|report\.html)"
    r"|tokenizer\.model|chat_template\.jinja"
    r"|generated(_.+)?_predictions\.jsonl|adapter/adapter_(config\.json|model\.safetensors)"
).fullmatch
# Not every model has these, and an earlier model's would be taken for the new one's.
_READ_IF_PRESENT = (CALIBRATION, "chat_template.jinja", "added_tokens.json")


def own_record(paths: RunPaths) -> dict[str, Any]:
    """The output folder's, unless that is another run's."""
    record = read_record(paths.output_dir / RECORD)
    return record if record.get("run_name") == paths.run_name else {}


def require_usable_folders(run: "Run", settings: Config) -> None:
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
    _require_no_foreign_files(paths, settings)
    require_writable_cache(settings)


def begin_run(run: "Run", *, restart: bool) -> None:
    """Once every check has passed, and not before, earlier outputs count as unfinished and --restart takes effect."""
    paths = run.paths
    run.lock.require_not_taken_over()
    if earlier := own_record(paths):
        if earlier.get("finished") and (kept := set_changed_weights_aside(paths.output_dir, earlier)):
            log.warning("%s is not what this run exported, so it is kept as %s", WEIGHTS, kept)
        write_record(paths.output_dir, earlier | {"finished": False})
    if restart:
        run.checkpoints.discard_all()


@contextmanager
def publishing_run(run: "Run", record: dict[str, Any], settings: PathSettings) -> Iterator[Path]:
    """Yields a folder to write a run's outputs to.

    The output folder may be a mount point or hold the user's files, so it cannot be swapped whole. Instead nothing
    moves until all is on the disk, config.json (which makes the folder loadable) follows the weights, and the record
    says "finished" last.
    """
    paths, lock, folder = run.paths, run.lock, run.paths.output_dir
    lock.require_held()
    if (folder / RECORD).exists():  # Other files that have come since the start are no reason to withhold the model.
        _require_no_foreign_files(paths, settings)
    with staging_folder(folder) as staging:
        yield staging
        write_json(staging / RUN_CONFIG, record["settings"])
        lock.require_not_taken_over()
        names = sorted(names_under(staging), key=lambda name: (name.endswith("_results.json"), name == "config.json"))
        checksum = checksum_of(staging / WEIGHTS)
        _remove_an_export(folder)
        write_record(folder, record | {"finished": False})
        (folder / "config.json").unlink(missing_ok=True)
        for path in (*list_folder(folder), *list_folder(folder / "adapter")):
            if is_ours(str(path.relative_to(folder))):
                path.unlink()
        move_files(staging, names, folder)
        write_record(folder, record | {"finished": True, "files": names, "weights_checksum": checksum})
    log.info("The model and its results are in %s", folder)


@contextmanager
def publishing_results(folder: Path) -> Iterator[Path]:
    """Yields a folder to write result files to. They replace those of the same sets once all are written."""
    with staging_folder(folder) as staging:
        yield staging
        names = sorted(names_under(staging), key=lambda name: name.endswith("_results.json"))
        for name in names:
            if name.endswith("_nbest_predictions.json"):
                (folder / name.replace("_nbest_predictions.", "_null_odds.")).unlink(missing_ok=True)
        move_files(staging, names, folder)
    log.info("The results are in %s", folder)


def publish_model(folder: Path, record: dict[str, Any], write_model: Callable[[Path], None]) -> None:
    """A model on its own, from no run's end."""
    require_writable(folder, "save_model")
    if "run_name" in read_record(folder / RECORD):
        raise InputError(f"{folder} holds a run's own model, with its scores. Save this one to another folder.")
    with staging_folder(folder) as staging:
        write_model(staging)
        write_json(staging / RUN_CONFIG, record["settings"])
        write_record(staging, record)
        _remove_an_export(folder)
        for name in _READ_IF_PRESENT:
            (folder / name).unlink(missing_ok=True)
        move_files(staging, sorted((path.name for path in staging.iterdir()), key="config.json".__eq__), folder)


def _remove_an_export(folder: Path) -> None:
    """Of an earlier model. An ONNX file that the user has made stays."""
    with suppress(InputError):
        if "onnx" in read_record(folder / RECORD):
            (folder / ONNX).unlink(missing_ok=True)


def _require_no_foreign_files(paths: RunPaths, settings: PathSettings) -> None:
    """What a kill has left behind does not count, and nor do the job's other folders."""
    if settings.overwrite_output_dir or own_record(paths):
        return
    inputs = [cache_dir_of(settings), *(prefix_of(settings) / name for name in (SQUAD_FOLDER, TFDS_FOLDER))]
    own = [path.resolve() for path in (paths.checkpoint_dir, paths.logging_dir, *inputs)]
    for path in list_folder(paths.output_dir):
        if paths.output_dir.resolve() in own:
            is_foreign = bool(is_ours(path.name)) or path.name in (RECORD, CARD)
        else:
            leads_to_own = any(place.is_relative_to(path.resolve()) for place in own)
            is_foreign = not (leads_to_own or path.name.endswith(PARTIAL) or path.name == "lost+found")
        if is_foreign:
            other = None if settings.run_name else read_record(paths.output_dir / RECORD).get("run_name")
            why = f" They are from {other}: with another model, data or settings, this is a new run." if other else ""
            raise RunConflict(
                f"--output_dir {paths.output_dir} holds files that are not from the run {paths.run_name}, such as "
                f"{path.name}.{why} Choose another folder, or pass --overwrite_output_dir, which replaces only the "
                "kinds of file that this job writes."
            )
