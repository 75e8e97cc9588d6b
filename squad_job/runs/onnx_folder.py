"""The folder of an ONNX export: what it records, and how its files enter it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.errors import InputError
from squad_job.model.files.finding import ONNX, has_weights
from squad_job.model.files.record import RECORD, read_record, write_record
from squad_job.model.source import Source
from squad_job.runs.outputs import is_ours
from squad_job.runtime.files import (
    PARTIAL,
    STAGING,
    list_folder,
    move_files,
    names_under,
    remove_partials,
    require_writable,
    staging_folder,
)

# The first has the best threshold, and the second lets `evaluate` warn of questions that were trained on.
_CARRIED_OVER = ("results", "trained_contexts")


def require_folder_for_onnx(folder: Path, *, overwrite: bool) -> None:
    require_writable(folder, "--output_dir")
    if has_weights(folder):
        raise InputError(f"--output_dir {folder} holds a model's weights. Give the export a folder of its own.")
    others = [path.name for path in list_folder(folder) if not path.name.endswith((PARTIAL, "lost+found"))]
    if others and not overwrite and "onnx" not in read_record(folder / RECORD):
        raise InputError(
            f"--output_dir {folder} holds files that are not from an export, such as {others[0]}. Choose another "
            "folder, or pass --overwrite_output_dir, which replaces only the kinds of file that this job writes."
        )


def onnx_record(source: Source, settings: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    """It has no `run_name` of its own, so that no run takes the folder for its output."""
    about = {"of": source.name, "run_name": source.record.get("run_name"), "longest_window": source.longest_window}
    carried = {name: source.record[name] for name in _CARRIED_OVER if name in source.record}
    return carried | {"onnx": about | figures, "settings": settings}


@contextmanager
def publishing_onnx(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields a folder and a record to fill. config.json, which makes the folder loadable, goes first and comes last."""
    record: dict[str, Any] = {}
    remove_partials(folder, STAGING)
    with staging_folder(folder) as staging:
        yield staging, record
        write_record(staging, record)
        (folder / "config.json").unlink(missing_ok=True)
        for path in list_folder(folder):
            if is_ours(path.name) or path.name == ONNX:
                path.unlink()
        move_files(
            staging, sorted(names_under(staging), key=lambda name: (name == "config.json", name != RECORD)), folder
        )
