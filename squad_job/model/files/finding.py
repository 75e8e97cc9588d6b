"""Finds a model's files, in a folder or on the Hugging Face Hub, and checks that we can use them."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, file_exists, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

from squad_job.errors import InputError, first_line
from squad_job.model.files.prepared import find_copy, store_copy
from squad_job.model.files.record import CALIBRATION, CARD, RECORD, read_record
from squad_job.model.model_types import GENERATIVE, LLAMAS, require_supported
from squad_job.runtime.files import fingerprint, list_folder, read_json, sha256_of

log = logging.getLogger(__name__)

ONNX = "model.onnx"
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "tf_model.h5", "tf_model.h5.index.json")
_PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# The keys of config.json that transformers 5 has renamed, with the names that transformers 4 reads.
_XLM_KEYS = {f"{name}_token_id": f"{name}_index" for name in ("bos", "eos", "pad")}
_FORMER_KEYS = {"xlm": _XLM_KEYS, "flaubert": _XLM_KEYS}
# One line, run where PyTorch is installed. It keeps a QA head if there is one, and adds none.
_CONVERT = (
    "import sys, transformers as t; source, target = sys.argv[1:]; "
    'name = (t.AutoConfig.from_pretrained(source).architectures or ["AutoModel"])[0]; '
    "getattr(t, name, t.AutoModel).from_pretrained(source).save_pretrained(target); "
    "t.AutoTokenizer.from_pretrained(source).save_pretrained(target)"
)


def has_weights(folder: Path) -> bool:
    return any(path.name in _WEIGHT_FILES for path in list_folder(folder))


def is_onnx_folder(name: str) -> bool:
    """If the folder has the weights too, those are used."""
    return os.path.isfile(Path(name, ONNX)) and not has_weights(Path(name))  # noqa: PTH113


class HubOutage(InputError):
    """Whether the file exists is unknown."""


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str | None = None  # a Hub commit; None for a folder
    copy: Path | None = None  # what `prepare` fetched

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, cache_dirs: Sequence[Path] = (), marker: str = "config.json"
    ) -> "ModelFiles":
        """Pins a Hub name to a commit, so that every rank, and every resume, reads the same files."""
        if Path(name).is_dir():
            if not (Path(name) / "config.json").is_file():
                raise InputError(f"The folder {name} has no config.json. Give --model a folder that holds a model.")
            return cls(name)
        if copy := find_copy(cache_dirs, name, revision, weights=True):
            return cls(name, copy.name, copy)
        config = None if Path(name).exists() else cls(name, revision).first_of(*dict.fromkeys([marker, "config.json"]))
        if config is None:
            raise InputError(
                f"Cannot find the model {name!r}: it is not a folder, and the Hugging Face Hub did not serve it. Check "
                "the spelling, set HF_TOKEN for a private model, or give --model a folder."
            )
        return cls(name, config.parent.name)

    @classmethod
    def of_tokenizer(cls, name: str, cache_dirs: Sequence[Path]) -> "ModelFiles":
        copy = None if Path(name).is_dir() else find_copy(cache_dirs, name, None, weights=False)
        return cls(name, copy.name, copy) if copy else cls(name)

    @property
    def _folder(self) -> Path | None:
        return next((folder for folder in (Path(self.name), self.copy) if folder and folder.is_dir()), None)

    def copy_to(self, cache_dir: Path, asked_for: str | None, *, weights: bool) -> Path:
        """Keeps a Hub model's files where a later `find` needs no network for them."""
        self.tokenizer()
        if weights:
            self.config()
        wanted = self.weight_files() if weights else []
        if self.revision is None:
            return Path(self.name)
        if self.record():
            self.optional_file(CALIBRATION)
        self.optional_file(CARD)
        snapshot = Path(snapshot_download(self.name, revision=self.revision, local_files_only=True))
        small = [path for path in snapshot.iterdir() if path.suffix in (".json", ".txt", ".model", ".md", ".jinja")]
        return store_copy(cache_dir, self.name, asked_for, [*small, *wanted], weights=weights)

    def file(self, filename: str) -> Path | None:
        if folder := self._folder:
            path = folder / filename
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except (OSError, HFValidationError) as error:
            # A Hub or a proxy that refuses us is no reason to ignore what we already have.
            if cached := _cached(self.name, filename, self.revision):
                return cached if isinstance(cached, Path) else None
            if _says_it_is_absent(error):
                return None
            cause = error.__cause__ or error
            reason = getattr(cause, "strerror", None) or _status_of(cause) or type(cause).__name__
            raise HubOutage(
                f"Cannot download {filename} of {self.name} ({reason}). Check the network, the proxy, and that HF_HOME "
                "is a writable folder with free space, or try again if the Hub is down. On a host with no internet, "
                "first run the prepare command where there is."
            ) from None

    def first_of(self, *filenames: str) -> Path | None:
        """In an outage, a later one that is in the cache will do."""
        outages = []
        for filename in filenames:
            try:
                if path := self.file(filename):
                    return path
            except HubOutage as outage:
                outages.append(outage)
        if outages:
            raise outages[0]
        return None

    def record(self) -> dict[str, Any]:
        """Empty unless one of our runs made the model. A cache that another program filled cannot tell."""
        try:
            return read_record(self.file(RECORD))
        except HubOutage:
            if not constants.HF_HUB_OFFLINE:
                log.warning(
                    "The Hub cannot be reached, so any settings that %s was exported with are unknown", self.name
                )
            return {}

    def optional_file(self, filename: str) -> Path | None:
        """For one that is not worth failing for in an outage."""
        try:
            return self.file(filename)
        except HubOutage:
            return None

    def config(self) -> Any:
        from transformers import CONFIG_MAPPING  # An ONNX export does without transformers, which takes seconds.

        path = self.file("config.json")
        fields = read_json(path) if path else {}
        require_supported(self.name, fields if isinstance(fields, dict) else {})
        former = _FORMER_KEYS.get(fields["model_type"], {})
        fields = {old: fields[new] for new, old in former.items() if new in fields} | fields
        if fields["model_type"] in LLAMAS:
            fields |= self._end_tokens()
        try:
            config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields, name_or_path=self.name)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"transformers refuses the config.json of {self.name} ({first_line(error)}). Mend that option, or "
                "choose another model."
            ) from None
        if config.model_type not in GENERATIVE:
            config.num_labels = 2  # A start and an end, even if the model was last a classifier.
        return config

    def _end_tokens(self) -> dict[str, Any]:
        """Those for generating, which may be more than the config names. In the config, they reach an export too."""
        path = self.optional_file("generation_config.json")
        fields = read_json(path) if path else None
        ends = fields.get("eos_token_id") if isinstance(fields, dict) else None
        return {} if ends is None else {"eos_token_id": ends}

    def weight_files(self) -> list[Path]:
        path = self.first_of(*_WEIGHT_FILES)
        if path is None:
            raise self._no_weights()
        if path.suffix != ".json":
            return [path]
        shards = {name: self.file(name) for name in sorted(set(read_json(path).get("weight_map", {}).values()))}
        if missing := [name for name, shard in shards.items() if shard is None]:
            raise InputError(f"{path} lists {missing[0]}, which is missing. Copy or download the model again.")
        return [shard for shard in shards.values() if shard]

    def digest(self) -> str:
        return fingerprint([sha256_of(path) for path in (self.file("config.json"), *self.weight_files()) if path])

    def tokenizer(self) -> Any:
        from squad_job.model.files.tokenizers import as_fast_tokenizer, load_tokenizer

        try:
            tokenizer = load_tokenizer(self._folder or self.name, self.revision)
        except Exception as error:  # transformers raises many kinds here, TypeError for a missing vocabulary among them
            reason = first_line(error)
            raise InputError(
                f"Cannot load a tokenizer from {self.name} ({reason}). Name one with --tokenizer_name."
            ) from None
        return as_fast_tokenizer(tokenizer)

    def _no_weights(self) -> InputError:
        if not any(map(self._has, _PICKLE_FILES)):
            return InputError(f"{self.name} has no model.safetensors or tf_model.h5. Copy or download the model again.")
        command = shlex.join(["python", "-c", _CONVERT, self.name, "converted-model"])
        return InputError(
            f"{self.name} has its weights only in pytorch_model.bin, a pickle, which can run code when it is loaded. "
            f"If you trust it, convert it where PyTorch is installed, then pass --model converted-model:\n  {command}"
        )

    def _has(self, filename: str) -> bool:
        if self._folder:
            return self.file(filename) is not None
        try:
            return file_exists(self.name, filename, revision=self.revision)
        except OSError:
            return isinstance(_cached(self.name, filename, self.revision), Path)


def _cached(name: str, filename: str, revision: str | None) -> Path | bool:
    """True if the cache knows that there is no such file."""
    try:
        path = try_to_load_from_cache(name, filename, revision=revision)
    except HFValidationError:
        return False
    return Path(path) if isinstance(path, str) else path is not None


def _says_it_is_absent(error: Exception) -> bool:
    """`LocalEntryNotFoundError` is a kind of `EntryNotFoundError`, but only means that the Hub gave no answer."""
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    return isinstance(error, HFValidationError) or _status_of(cause) in (401, 403, 404, 410)


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
