"""Reads and writes the record that our checkpoints and exports keep of the run that made them.

An output folder gets uploaded, so its record has two files: a public one, and a sibling with what that leaves out.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from squad_job.config.paths import (
    base_name,
    private_sibling,
    public_settings,
    without_folders,
    without_hashes,
    without_path_fields,
)
from squad_job.errors import InputError
from squad_job.model.files.manifest import OPTIMIZER
from squad_job.runtime.files import fingerprint, read_json, remove_partials, require_known_version, write_json
from squad_job.version import VERSION

RECORD = "squad_job.json"
FORMAT_VERSION = 2
_CHECKPOINT_FORMAT_VERSION = 1  # A checkpoint's record has no private sibling.
_MAPPINGS = ("base_model", "course", "judging", "settings", "results", "architecture", "score_warnings", "onnx")
RUN_CONFIG, CARD, CALIBRATION = "run_config.json", "README.md", "calibration.json"  # which lie beside it
_PRIVATE_KEYS = ("output_dir", "default_name", "resumed_from", "checksums")
_MODEL_FLAGS = ("model_name_or_path", "tokenizer_name", "teacher")  # Their hashes are of weights and vocabularies.
_COUNTED = re.compile(r"(.*), (\d+ questions)", re.DOTALL)
_ROOT = r"(?:s3:/|~|\.\.?)?/"
_NEXT_PATH = re.compile(rf"(?:[\w.-]+=)?{_ROOT}")
# A folder's name may have spaces, so this runs to the last slash before the next path.
_PATH_IN_TEXT = re.compile(rf"""(?<![^\s=("']){_ROOT}(?=\S)(?:(?:(?!\s{_NEXT_PATH.pattern}).)*/(?=[^\s,]))?([^\s,]*)""")
_QUOTE = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # as repr writes it
_QUOTED_ANSWERS = re.compile(rf" \({_QUOTE}(?:, {_QUOTE})*(?: and \d+ more)?\)")


class RunRecord(TypedDict, total=False):
    """The content of squad_job.json. A model that no run wrote, such as an ONNX export, has only some of the keys."""

    # What identifies the run.
    run_name: str
    default_name: str  # the name that its flags would give it
    output_dir: str
    base_model: dict[str, Any]  # `name` and `revision`
    architecture: dict[str, Any]  # the fields of config.json that change what the model computes
    course: dict[str, Any]  # the training settings and hashes of inputs, which a resume must keep
    judging: dict[str, Any]  # the evaluation settings and the hash of the held-out data
    code: dict[str, Any]  # evidence of what a Python caller's functions compute
    settings: dict[str, Any]  # all of them, as they ran
    asked_batch_size: int
    resumed_from: str | None  # the name of the checkpoint that --resume_from_checkpoint gave
    data_rules: int  # see `runs/migrate.py` for these two
    defaults_version: int
    # What the model carries over to later runs.
    trained_contexts: str
    open_limits: list[str]
    has_random_head: bool
    # What a finished run adds.
    finished: bool
    global_batch: int
    precision: str
    results: dict[str, Any]
    score_warnings: dict[str, list[str]]  # by set
    training_warnings: list[str]
    intervals: dict[str, dict[str, Any]]  # by set, and then by score
    cross_validated: list[str]  # the sets whose results are those of the folds
    verdicts: dict[str, str]  # by set: whether training helped
    seen_questions: dict[str, int]  # by set: how many of its questions the model was trained on
    files: list[str]
    checksums: dict[str, int]  # by file
    weights_checksum: int
    # What an ONNX export has.
    onnx: dict[str, Any]
    model_sha256: str | None


def read_record(path: Path | None) -> RunRecord:
    """Returns the record, with its private part if that lies beside it."""
    if not (path and path.is_file()):
        return {}
    record = read_json(path)
    if not isinstance(record, dict) or not all(isinstance(record.get(part, {}), dict) for part in _MAPPINGS):
        raise InputError(f"{path} is not the record of a run. Move it away.")
    require_known_version(path, record.get("format_version", 0), FORMAT_VERSION)
    return cast(RunRecord, _merged(record, _private_part(path, record)))


def write_record(folder: Path, record: RunRecord) -> None:
    """Writes the private file, then the public one. The first also keeps the previous record's part, for a kill."""
    path = folder / RECORD
    if (folder / OPTIMIZER).exists():  # a checkpoint, which is never uploaded
        write_json(path, {**record, "format_version": _CHECKPOINT_FORMAT_VERSION, "release": VERSION})
        return
    whole = {**record, "format_version": FORMAT_VERSION, "release": VERSION, "id": None}
    public = public_record(whole)
    whole["id"] = public["id"] = fingerprint(public)[:16]
    earlier = read_json(path) if path.is_file() else {}
    parts = {earlier["id"]: part} if (part := _private_part(path, earlier)) else {}
    parts[public["id"]] = _difference(whole, public)
    remove_partials(folder, re.escape(private_sibling(path).name))
    write_json(private_sibling(path), parts)
    write_json(path, public)


def _private_part(path: Path, public: dict[str, Any]) -> dict[str, Any]:
    """Returns what a public record leaves out, or nothing if the sibling is another record's, as after a download."""
    if not ("id" in public and (sibling := private_sibling(path)).is_file()):
        return {}
    parts = read_json(sibling)
    if not isinstance(parts, dict) or not all(isinstance(part, dict) for part in parts.values()):
        raise InputError(f"{sibling} is not the private part of a run's record. Move it away.")
    return parts.get(str(public["id"]), {})


def _difference(whole: dict[str, Any], public: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of `whole`, at any depth, that `public` lacks or has changed. `_merged` undoes it."""
    return {
        key: _difference(value, public[key]) if isinstance(public.get(key), dict) else value
        for key, value in whole.items()
        if key not in public or public[key] != value
    }


def _merged(public: dict[str, Any], private: dict[str, Any]) -> dict[str, Any]:
    return public | {
        key: _merged(public[key], value) if isinstance(public.get(key), dict) and isinstance(value, dict) else value
        for key, value in private.items()
    }


def public_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record without its private keys, and with base names in place of paths."""
    public = {
        key: value for key, value in record.items() if key not in _PRIVATE_KEYS and not key.startswith("trained_")
    }
    settings = record.get("settings", {})
    for key, value in public.items():
        if key == "run_name":
            public[key] = without_hashes(value)
        elif key == "settings":
            public[key] = public_settings(value)
        elif key == "architecture":
            public[key] = without_path_fields(value)
        elif key == "base_model":
            public[key] = value | {"name": without_folders(value["name"])}
        elif key == "onnx":
            run_name = value.get("run_name") and without_hashes(value["run_name"])
            public[key] = value | {"of": without_folders(value.get("of", "")), "run_name": run_name}
        elif key in ("course", "judging"):
            public[key] = {name: _public_entry(entry, settings) for name, entry in value.items()}
        elif key == "score_warnings":
            public[key] = {name: list(map(_public_text, warnings)) for name, warnings in value.items()}
        elif key == "training_warnings":
            public[key] = list(map(_public_text, value))
    return public


def data_names(name: str, settings: dict[str, Any]) -> list[str]:
    """Returns the base names of the files in a record's name for its data, which is "FILE FILE, N questions"."""
    joined = counted[1] if (counted := _COUNTED.fullmatch(name)) else name
    if joined.startswith("tfds:"):
        return [joined]
    known = (settings.get(flag) or () for flag in ("validation_file", "train_file"))
    return list(map(base_name, next((files for files in known if " ".join(files) == joined), None) or _split(joined)))


def _split(joined: str) -> list[str]:
    """Splits the files that `evaluate` has just read. A space may lie between two of them, or inside a name."""
    entries: list[str] = []
    for word in joined.split(" "):
        last = entries[-1] if entries else ""
        is_whole = any(map(os.path.isfile, (last, last.partition("=")[2])))
        starts_a_set = re.match(r"[\w.-]+=", word) and re.search(r"\.[a-z]+$", last)
        if not entries or is_whole or starts_a_set or _NEXT_PATH.match(word):
            entries.append(word)
        else:
            entries[-1] += f" {word}"
    return entries


def _public_entry(entry: Any, settings: dict[str, Any]) -> Any:
    """Cleans an entry of the training or evaluation settings. One that stands for a file's content is a dict."""
    if not (isinstance(entry, dict) and "name" in entry):
        return entry
    flag, name = entry.get("flag", ""), entry["name"]
    if flag in _MODEL_FLAGS:
        names = settings.get("teacher", [name]) if flag == "teacher" else [name]
        return entry | {"name": " ".join(map(without_folders, names))}
    if counted := _COUNTED.fullmatch(name):
        return {"flag": flag, "name": f"{' '.join(data_names(name, settings))}, {counted[2]}"}
    return {"flag": flag, "name": _public_text(name)}


def _public_text(text: str) -> str:
    """Cuts a warning's paths down to their base names, and drops any list of the answers that it is about."""
    text = _PATH_IN_TEXT.sub(lambda path: without_hashes(path[1]), _QUOTED_ANSWERS.sub("", text))
    return re.sub(r"\w[^\s,]*/[^\s,]*", lambda word: base_name(word[0]) if os.path.exists(word[0]) else word[0], text)  # noqa: PTH110
