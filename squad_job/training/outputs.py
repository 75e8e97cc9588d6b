"""The output folder: whose it is, and how files enter it whole."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.data.checksums import checksum_of
from squad_job.errors import InputError
from squad_job.files import (
    PARTIAL,
    STAGING,
    list_folder,
    move_files,
    names_under,
    read_json,
    remove_partials,
    require_known_version,
    require_writable,
    staging_folder,
    write_json,
)
from squad_job.model.source import ModelSource
from squad_job.places import RECORD, WEIGHTS
from squad_job.version import VERSION

FORMAT_VERSION = 1
_MAPPINGS = ("base_model", "course", "judging", "settings", "results", "architecture", "score_warnings")  # in a record
RUN_CONFIG = "run_config.json"
# What a run may write. A stale one, left beside another run's model, would mislead.
_is_ours = re.compile(
    r"config\.json|model\.safetensors|tokenizer(_config)?\.json|special_tokens_map\.json|added_tokens\.json"
    r"|vocab\.(txt|json)|merges\.txt|spiece\.model|sentencepiece\.bpe\.model|train_results\.json|run_config\.json"
    r"|eval(_.+)?_(results\.json|predictions\.json|null_odds\.json|report\.html)"
    r"|generated(_.+)?_predictions\.jsonl|adapter/adapter_(config\.json|model\.safetensors)"
).fullmatch


def read_record(path: Path | None) -> dict[str, Any]:
    record = read_json(path) if path and path.is_file() else {}
    if not isinstance(record, dict) or not all(isinstance(record.get(part, {}), dict) for part in _MAPPINGS):
        raise InputError(f"{path} is not the record of a run. Move it away.")
    if path:
        require_known_version(path, record.get("format_version", 0), FORMAT_VERSION)
    return record


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / RECORD, record | {"format_version": FORMAT_VERSION, "release": VERSION})


def record_of(source: ModelSource) -> dict[str, Any]:
    """Empty unless the model came from one of our runs."""
    return read_record(source.record_file())


def foreign_files(folder: Path, own_folders: Sequence[Path]) -> list[str]:
    """What the folder holds, apart from leftovers of a kill and the job's other folders."""
    own = [path.resolve() for path in own_folders]
    if folder.resolve() in own:
        return [path.name for path in list_folder(folder) if _is_ours(path.name) or path.name in (RECORD, "README.md")]
    return [
        path.name
        for path in list_folder(folder)
        if not path.name.endswith(PARTIAL)
        and path.name != "lost+found"
        and not any(place.is_relative_to(path.resolve()) for place in own)
    ]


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


def publish_model(folder: Path, record: dict[str, Any], write_model: Callable[[Path], None]) -> None:
    """A model on its own, from no run's end."""
    require_writable(folder, "save_model")
    if "run_name" in read_record(folder / RECORD):
        raise InputError(f"{folder} holds a run's own model, with its scores. Save this one to another folder.")
    with staging_folder(folder) as staging:
        write_model(staging)
        write_record(staging, record)
        move_files(staging, sorted((path.name for path in staging.iterdir()), key="config.json".__eq__), folder)


@contextmanager
def publishing_run(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Yields a folder to write a run's outputs to.

    The output folder may be a mount point or hold the user's files, so it cannot be swapped whole. Instead nothing
    moves until all is on the disk, config.json (which makes the folder loadable) follows the weights, and the record
    says "finished" last.
    """
    remove_partials(folder, f"{STAGING}|{re.escape(RECORD)}")
    with staging_folder(folder) as staging:
        yield staging
        names = sorted(names_under(staging), key=lambda name: (name.endswith("_results.json"), name == "config.json"))
        checksum = checksum_of(staging / WEIGHTS)
        write_record(folder, record | {"finished": False})
        (folder / "config.json").unlink(missing_ok=True)
        for path in (*list_folder(folder), *list_folder(folder / "adapter")):
            if _is_ours(str(path.relative_to(folder))):
                path.unlink()
        move_files(staging, names, folder)
        write_record(folder, record | {"finished": True, "files": names, "weights_checksum": checksum})
