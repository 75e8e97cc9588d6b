"""Tends the files of a model's folder: finds damaged ones, and replaces a model without losing what the user added."""

import enum
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from squad_job.config.paths import private_sibling, without_path_fields
from squad_job.errors import InputError
from squad_job.model.files.finding import ONNX
from squad_job.model.files.record import CALIBRATION, CARD, RECORD, RunRecord, read_record, write_record
from squad_job.model.files.tensors import WEIGHTS, read_metadata
from squad_job.runs import migrate
from squad_job.runs.card.merging import merged_card
from squad_job.runtime.files import PARTIAL, checksum_of, list_folder, move_files, names_under, read_json, write_json

log = logging.getLogger(__name__)

EARLIER = "eval_earlier"  # The manual's upload command leaves it out.
_CONFIG, _TRAIN_RESULTS = "config.json", "train_results.json"
_RESULT = re.compile(
    r"(?:eval|generated)(_.+?)??_(?:results\.json|marks\.json|(?:nbest_)?predictions\.jsonl?|null_odds\.json|report\.html)"
)
_CALIBRATION_FILES = (CALIBRATION, private_sibling(Path(CALIBRATION)).name)
# What the job may write. A stale one, left beside another model, would mislead.
is_ours = re.compile(
    r"(generation_)?config\.json|model\.safetensors|tokenizer(_config)?\.json|special_tokens_map\.json"
    r"|added_tokens\.json|vocab\.(txt|json)|merges\.txt|spiece\.model|sentencepiece\.bpe\.model|tokenizer\.model"
    r"|chat_template\.jinja|train_results\.json|(eval_private_)?(run_config|calibration)\.json"
    r"|eval(_.+)?_(results\.json|marks\.json|predictions\.json|null_odds\.json|report\.html)"
    r"|generated(_.+)?_predictions\.jsonl|adapter/adapter_(config\.json|model\.safetensors)"
).fullmatch


@dataclass(frozen=True)
class Written:
    names: list[str]
    checksums: dict[str, int]  # by which a later command knows the files that nobody has changed


def is_leftover(path: Path) -> bool:
    """Returns whether a kill or the file system has left this behind, so that it is nobody's."""
    return path.name.endswith(PARTIAL) or path.name in ("lost+found", private_sibling(Path(RECORD)).name)


def earlier_record(folder: Path) -> RunRecord:
    """Returns nothing for a record that cannot be read, as --overwrite_output_dir lets an export replace that."""
    with suppress(InputError):
        return read_record(folder / RECORD)
    return {}


def replace_model(folder: Path, staging: Path, record: RunRecord, *, is_same_model: bool) -> Written:
    """Moves the staged files in, with their record. config.json, which makes the folder loadable, goes first.

    It comes back after the weights, and the results follow it.
    """
    for path in (staging / name for name in (_CONFIG, "tokenizer_config.json")):
        if (public := without_path_fields(fields := read_json(path))) != fields:
            write_json(path, public)
    _merge_card(folder / CARD, staging / CARD, is_same_model)
    names = sorted(names_under(staging), key=lambda name: (name.endswith("_results.json"), name == _CONFIG))
    checksums = {name: checksum_of(staging / name) for name in names if name not in (CARD, WEIGHTS, _TRAIN_RESULTS)}
    _remove_earlier_files(folder, checksums, is_same_model)
    migrate.clean_calibration(folder / CALIBRATION)
    write_record(folder, record | {"checksums": checksums})
    move_files(staging, names, folder)
    return Written(names, checksums)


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
    earlier = earlier_record(folder)
    found = [str(path.relative_to(folder)) for path in (*list_folder(folder), *list_folder(folder / "adapter"))]
    has_export = "onnx" in earlier or ONNX in staged  # An ONNX file that the user has made stays.
    names = [name for name in found if (is_ours(name) and name != WEIGHTS) or (name == ONNX and has_export)]
    if WEIGHTS in found and not is_same_model and _are_users_weights(folder, earlier):
        names.append(WEIGHTS)
    names = [name for name in names if not (is_same_model and _is_still_valid(name, earlier, staged))]
    aside = next(path for number in count(1) if not (path := folder / EARLIER / str(number)).exists())
    users = [name for name in names if not _is_disposable(folder, name, earlier, staged)]
    # A set's files are of use only together.
    users += [name for name in names if _set_of(name) in {_set_of(each) for each in users} - {None}]
    for name in sorted(names, key=_CONFIG.__ne__):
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
    """Returns whether the job did not write them. A run has already set aside any changed weights of its own."""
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


class Damage(enum.Enum):
    MISSING = "missing"
    UNREADABLE = "damaged"
    CHANGED = "damaged or replaced"


def damaged_files(folder: Path, record: RunRecord) -> dict[str, Damage]:
    return {name: damage for name in record["files"] if (damage := _damage_to(folder / name, record))}


def set_changed_weights_aside(folder: Path, record: RunRecord) -> Path | None:
    """Renames weights that have changed but still load, as they may be the user's work. Returns the new path."""
    path = folder / WEIGHTS
    if _damage_to(path, record) is not Damage.CHANGED:
        return None
    return path.replace(folder / f"{WEIGHTS}.changed-{checksum_of(path):08x}")


def _damage_to(path: Path, record: RunRecord) -> Damage | None:
    if not path.is_file():
        return Damage.MISSING
    try:
        if path.suffix == ".json":
            read_json(path)
        elif path.suffix == ".safetensors":
            read_metadata(path)  # It checks the file's length too.
    except (InputError, OSError, SafetensorError):
        return Damage.UNREADABLE
    is_changed = path.name == WEIGHTS and record.get("weights_checksum") not in (None, checksum_of(path))
    return Damage.CHANGED if is_changed else None
