"""Loads a tokenizer's files, as transformers 4 or 5 saved them, from a temporary folder that has nothing else.

Given a Hub name, transformers 4.57 fails in an outage if the vocabulary is large. Given a model's own folder, it opens
any path that the tokenizer's JSON files name, and later copies that file into an export.

An ONNX export does without transformers, whose import takes seconds, so it is imported only on use.
"""

import copy
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from squad_job.errors import InputError, first_line
from squad_job.model.files.names import is_file_name, require_no_link_to_another_file
from squad_job.runtime.files import read_json, write_json

log = logging.getLogger(__name__)

CONFIG, TOKENIZER_CONFIG, FAST_TOKENIZER = "config.json", "tokenizer_config.json", "tokenizer.json"
_SETTINGS = (CONFIG, TOKENIZER_CONFIG, "special_tokens_map.json")
# In the order of downloading. The vocabularies come last, so that a download that was cut short does not load.
TOKENIZER_FILES = (
    *_SETTINGS,
    *("added_tokens.json", "chat_template.jinja", FAST_TOKENIZER, "merges.txt", "bpe.codes", "vocab.json", "vocab.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model", "tokenizer.model"),
)
_PATH_KEYS = ("_file", "_files", "_path", "_dir", "init_inputs", "_auto_class")  # by their endings
_PLAIN = "TokenizersBackend"  # transformers 5's name for a tokenizer that is only its tokenizer.json
# These give token types in transformers 4 but not in 5, where the model has therefore learnt without them.
_WITHOUT_TYPES = (_PLAIN, "AlbertTokenizer", "BigBirdTokenizer", "FunnelTokenizer", "RemBertTokenizer")


def load_tokenizer(name: str, files: Mapping[str, Path]) -> Any:
    """Loads the tokenizer of the model `name` from `files`, the real paths of the `TOKENIZER_FILES` that it has."""
    with tempfile.TemporaryDirectory() as parent:
        # If no file names the tokenizer's class, transformers goes by the folder's name.
        _gather(files, folder := Path(parent, Path(name).resolve().name))
        try:
            tokenizer = _from_folder(folder)
            tokenizer.name_or_path = name
        except Exception as error:  # transformers raises many kinds here, TypeError for a missing vocabulary among them
            reason = first_line(error).replace(str(folder), name)
            raise InputError(
                f"Cannot load a tokenizer from {name} ({reason}). Name one with --tokenizer_name."
            ) from None
    # The tokenizer copies its vocabulary when it is saved, by which time the folder is gone.
    real_paths = {str(folder / filename): str(path.absolute()) for filename, path in files.items()}
    for key, value in list(vars(tokenizer).items()):
        if isinstance(value, str) and value in real_paths:
            setattr(tokenizer, key, real_paths[value])
    tokenizer.init_kwargs = {key: value for key, value in tokenizer.init_kwargs.items() if str(value) not in real_paths}
    return as_fast_tokenizer(tokenizer)


def _gather(files: Mapping[str, Path], folder: Path) -> None:
    """Fills a new folder with links to the vocabularies, and with copies of the settings that name no path."""
    folder.mkdir(exist_ok=True)
    for filename, path in files.items():
        if filename != CONFIG:
            require_no_link_to_another_file(path)
        if filename in _SETTINGS:
            fields = without_paths(read_fields(path))
            write_json(folder / filename, without_regex_warning(fields) if filename == CONFIG else fields)
        else:
            (folder / filename).symlink_to(path.absolute())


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


def _from_folder(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    fields = get_tokenizer_config(folder)
    if not _is_from_transformers_5(fields):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    kind, changes = fields.get("tokenizer_class"), dict[str, Any]()
    if isinstance(extra := fields.get("extra_special_tokens"), list):
        changes |= {"extra_special_tokens": {}, "additional_special_tokens": extra}
    if named := fields.get("model_specific_special_tokens"):
        changes |= {"extra_special_tokens": named}
    if kind in _WITHOUT_TYPES and "model_input_names" not in fields:
        changes["model_input_names"] = ["input_ids", "attention_mask"]
    if kind == "T5Tokenizer":
        changes["add_prefix_space"] = None  # Any value asks for a SentencePiece file, which transformers 5 leaves out.
    if kind != _PLAIN:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **changes)
    # Unless it is told otherwise, transformers 4 turns a byte-level tokenizer's leading space off.
    splitter = read_json(folder / FAST_TOKENIZER).get("pre_tokenizer") or {}
    changes["add_prefix_space"] = splitter.get("add_prefix_space", False)
    return PreTrainedTokenizerFast.from_pretrained(folder, **changes)


def _is_from_transformers_5(fields: dict[str, Any]) -> bool:
    """Detects a tokenizer of transformers 5. If 4 saves it again, it keeps `backend`, but adds two keys of its own."""
    saved_by_4 = "added_tokens_decoder" in fields and isinstance(fields.get("extra_special_tokens"), dict)
    has_v5_keys = "backend" in fields or isinstance(fields.get("extra_special_tokens"), list)
    return fields.get("tokenizer_class") == _PLAIN or (has_v5_keys and not saved_by_4)


def as_fast_tokenizer(tokenizer: Any) -> Any:
    """Returns the tokenizer in a form that gives character offsets, and that is safe to save."""
    from transformers import AutoTokenizer

    tokenizer = _safe_to_save(tokenizer)
    if not tokenizer.is_fast:
        name = tokenizer.name_or_path
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not tokenizer.is_fast:
            raise InputError(f"The tokenizer of {name} has no fast form, so it gives no offsets. Choose another model.")
        tokenizer.name_or_path = name
    return tokenizer


def _safe_to_save(tokenizer: Any) -> Any:
    """Leaves out what `save_pretrained` would write outside its folder, or copy there unread.

    It uses each chat template's name as a path, and copies `vocab_file` as if that were a SentencePiece model.
    """
    name, templates = tokenizer.name_or_path, tokenizer.chat_template
    if isinstance(templates, dict) and not all(map(is_file_name, templates)):
        log.warning("%s has a chat template whose name is a path, so that template is left out", name)
        tokenizer = copy.copy(tokenizer)  # It may be a caller's.
        tokenizer.chat_template = {key: text for key, text in templates.items() if is_file_name(key)} or None
        tokenizer.init_kwargs = {key: value for key, value in tokenizer.init_kwargs.items() if key != "chat_template"}
    if tokenizer.is_fast and (path := getattr(tokenizer, "vocab_file", None)) and not _is_sentencepiece(path):
        tokenizer = copy.copy(tokenizer)
        tokenizer.vocab_file = None  # tokenizer.json has the whole vocabulary too.
    return tokenizer


def _is_sentencepiece(path: Any) -> bool:
    from sentencepiece import SentencePieceProcessor

    try:
        return bool(SentencePieceProcessor().Load(str(path)))
    except (OSError, RuntimeError):
        return False


@dataclass(frozen=True)
class PlainTokenizer:
    """An ONNX export's tokenizer. It has what answering needs of a fast tokenizer, under transformers' names."""

    name_or_path: str
    backend_tokenizer: Tokenizer
    cls_token_id: int | None
    pad_token_id: int | None
    model_input_names: list[str]

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    @classmethod
    def read(cls, name: str, definition: Path | None, described: Path | None) -> "PlainTokenizer":
        """Loads the model `name`'s tokenizer from its tokenizer.json and its tokenizer_config.json."""
        if not (definition and described):
            raise InputError(f"{name} lacks tokenizer.json or tokenizer_config.json. Export the model again.")
        fields = read_json(described)
        try:
            backend = Tokenizer.from_file(str(definition))
            ids = [backend.token_to_id(_text_of(fields.get(f"{role}_token"))) for role in ("cls", "pad")]
        except Exception as error:  # The library raises a plain Exception.
            reason = first_line(error)
            raise InputError(f"Cannot load the tokenizer of {name} ({reason}). Export the model again.") from None
        names = fields.get("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
        return cls(name, backend, ids[0], ids[1], names)


def _text_of(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token or ""
