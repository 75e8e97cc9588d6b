"""Gathers a tokenizer's files in a temporary folder, so that transformers can read nothing else.

Given a Hub name, transformers 4.57 fails in an outage if the vocabulary is large. Given a model's own folder, it opens
any path that the tokenizer's JSON files name, and later copies that file into an export.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from squad_job.errors import InputError
from squad_job.model.files.names import require_no_link_to_another_file
from squad_job.runtime.files import read_json, write_json

CONFIG, TOKENIZER_CONFIG, FAST_TOKENIZER = "config.json", "tokenizer_config.json", "tokenizer.json"
_SETTINGS = (CONFIG, TOKENIZER_CONFIG, "special_tokens_map.json")
# In the order of downloading. The vocabularies come last, so that a download that was cut short does not load.
TOKENIZER_FILES = (
    *_SETTINGS,
    *("added_tokens.json", "chat_template.jinja", FAST_TOKENIZER, "merges.txt", "bpe.codes", "vocab.json", "vocab.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model", "tokenizer.model"),
)
_PATH_KEYS = ("_file", "_files", "_path", "_dir", "init_inputs", "_auto_class")  # by their endings


@contextmanager
def tokenizer_folder(name: str, files: Mapping[str, Path]) -> Iterator[Path]:
    """Yields the folder. `files` has the real path for each of the `TOKENIZER_FILES` that the model has."""
    with tempfile.TemporaryDirectory() as parent:
        # If no file names the tokenizer's class, transformers goes by the folder's name.
        folder = Path(parent, Path(name).resolve().name)
        folder.mkdir(exist_ok=True)
        for filename, path in files.items():
            if filename != CONFIG:
                require_no_link_to_another_file(path)
            if filename in _SETTINGS:
                fields = without_paths(read_fields(path))
                write_json(folder / filename, without_regex_warning(fields) if filename == CONFIG else fields)
            else:
                (folder / filename).symlink_to(path.absolute())
        yield folder


def read_fields(path: Path) -> dict[str, Any]:
    if not isinstance(fields := read_json(path), dict):
        raise InputError(f"{path} is not a JSON object. Copy or download the model again.")
    return fields


def without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings that name a file. Many published models have some, left from their authors' machines."""
    return {key: value for key, value in fields.items() if not (value and key.endswith(_PATH_KEYS))}


def without_regex_warning(config: dict[str, Any]) -> dict[str, Any]:
    """Keeps transformers from taking a large vocabulary for Mistral's, and advising a fix that would damage it.

    Releases 4.57.3 to 4.57.6 look at the model's type only if config.json says that an earlier release wrote it.
    """
    return config if config.get("model_type") == "mistral" else config | {"transformers_version": "4.57.1"}
