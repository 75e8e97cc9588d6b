"""Checks the folder of an ONNX export, and writes its files and its record there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.errors import InputError
from squad_job.model.files.finding import has_weights
from squad_job.model.files.record import RECORD, RunRecord, read_record
from squad_job.model.source import Source
from squad_job.runs import migrate
from squad_job.runs.replacing import earlier_record, is_leftover, replace_model
from squad_job.runtime.files import STAGING, list_folder, remove_partials, require_writable, staging_folder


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
