"""Loads a tokenizer's files, as transformers 4 or transformers 5 saved them."""

import copy
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from squad_job.errors import InputError, first_line
from squad_job.model.files.names import is_file_name
from squad_job.model.files.tokenizer_folder import FAST_TOKENIZER, tokenizer_folder
from squad_job.runtime.files import read_json

log = logging.getLogger(__name__)

_PLAIN = "TokenizersBackend"  # transformers 5's name for a tokenizer that is only its tokenizer.json
# These give token types in transformers 4 but not in 5, where the model has therefore learnt without them.
_WITHOUT_TYPES = (_PLAIN, "AlbertTokenizer", "BigBirdTokenizer", "FunnelTokenizer", "RemBertTokenizer")


def load_tokenizer(name: str, files: Mapping[str, Path]) -> Any:
    """Loads the tokenizer of the model `name` from those files and no others."""
    with tokenizer_folder(name, files) as folder:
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


def _from_folder(folder: Path) -> Any:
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
    try:
        return bool(SentencePieceProcessor().Load(str(path)))
    except (OSError, RuntimeError):
        return False
