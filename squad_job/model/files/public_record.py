"""The part of a run's record that may be uploaded: it has no local path, and no hash that could confirm a text."""

import os
import re
from collections.abc import Mapping
from typing import Any

from squad_job.config.paths import base_name, without_folders, without_hashes
from squad_job.config.private import public_settings, without_path_fields

_PRIVATE_KEYS = ("output_dir", "default_name", "resumed_from", "checksums")
_MODEL_FLAGS = ("model_name_or_path", "tokenizer_name", "teacher")  # Their hashes are of weights and vocabularies.
_COUNTED = re.compile(r"(.*), (\d+ questions)", re.DOTALL)
_ROOT = r"(?:s3:/|~|\.\.?)?/"
_NEXT_PATH = re.compile(rf"(?:[\w.-]+=)?{_ROOT}")
# A folder's name may have spaces, so this runs to the last slash before the next path.
_PATH_IN_TEXT = re.compile(rf"""(?<![^\s=("']){_ROOT}(?=\S)(?:(?:(?!\s{_NEXT_PATH.pattern}).)*/(?=[^\s,]))?([^\s,]*)""")
_QUOTE = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""  # as repr writes it
_QUOTED_ANSWERS = re.compile(rf" \({_QUOTE}(?:, {_QUOTE})*(?: and \d+ more)?\)")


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
    """Cleans an entry of `course` or `judging`. One that stands for a file's content is a dict."""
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
