"""Finds a model's files, in a folder or on the Hugging Face Hub, and checks that we can use them."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, file_exists, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from squad_job.errors import InputError, first_line
from squad_job.model.files.names import require_file_name
from squad_job.model.files.record import CALIBRATION, CARD, RECORD, RunRecord, read_record
from squad_job.model.files.tokenizers import (
    CONFIG,
    FAST_TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    load_tokenizer,
    read_fields,
    without_paths,
)
from squad_job.model.model_types import GENERATIVE, LLAMAS, require_supported
from squad_job.runtime.files import (
    CHECKSUMS,
    fingerprint,
    is_intact,
    list_folder,
    read_json,
    sha256_of,
    whole_folder,
    write_checksums,
    write_json,
)

log = logging.getLogger(__name__)

ONNX = "model.onnx"
_COMMIT = re.compile(r"[0-9a-f]{40}")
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
FORMAT_VERSION = 1  # of what `prepare` copies. It is in the folder's name, so a later release makes its own copy.
_REVISIONS = "revisions.json"  # maps each revision that was asked for to its commit


def has_weights(folder: Path) -> bool:
    return any(path.name in _WEIGHT_FILES for path in list_folder(folder))


def is_onnx_folder(name: str) -> bool:
    """Returns whether the folder has an ONNX export and no weights. If it has both, the weights are used."""
    return os.path.isfile(Path(name, ONNX)) and not has_weights(Path(name))  # noqa: PTH113


class HubOutage(InputError):
    """The Hub is down, or denies access, so whether the file exists is unknown."""


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str | None = None  # a Hub commit; None for a folder
    copy: Path | None = None  # what `prepare` fetched

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, cache_dirs: Sequence[Path] = (), marker: str = CONFIG
    ) -> "ModelFiles":
        """Pins a Hub name to a commit, so that every rank, and every resume, reads the same files."""
        if Path(name).is_dir():
            if not (Path(name) / CONFIG).is_file():
                raise InputError(f"The folder {name} has no config.json. Give --model a folder that holds a model.")
            return cls(name)
        if copy := _find_copy(cache_dirs, name, revision, weights=True):
            return cls(name, copy.name, copy)
        config = None if Path(name).exists() else cls(name, revision).first_of(*dict.fromkeys([marker, CONFIG]))
        if config is None:
            raise InputError(
                f"Cannot find the model {name!r}: it is not a folder, and the Hugging Face Hub did not serve it. Check "
                "the spelling, set HF_TOKEN for a private model, or give --model a folder."
            )
        return cls(name, config.parent.name)

    @classmethod
    def of_tokenizer(cls, name: str, cache_dirs: Sequence[Path]) -> "ModelFiles":
        copy = None if Path(name).is_dir() else _find_copy(cache_dirs, name, None, weights=False)
        return cls(name, copy.name, copy) if copy else cls(name)

    @property
    def _folder(self) -> Path | None:
        return next((folder for folder in (Path(self.name), self.copy) if folder and folder.is_dir()), None)

    def copy_to(self, cache_dir: Path, asked_for: str | None, *, weights: bool) -> Path:
        """Copies a Hub model's files into `cache_dir`, where a later `find` needs no network for them."""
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
        home, commit = _home(cache_dir, self.name, weights), snapshot.name
        if not _is_usable(home / commit):  # Otherwise a job may be reading it.
            with whole_folder(home / commit) as folder:
                for path in (*small, *wanted):
                    shutil.copyfile(path, folder / path.name)
                write_checksums(folder)
        write_json(home / _REVISIONS, _commits(home) | {asked_for or "main": commit})
        return home / commit

    def file(self, filename: str) -> Path | None:
        """Returns a file's local path, downloading it if need be, or None if the model has no such file."""
        if folder := self._folder:
            path = folder / filename
            return path if path.is_file() else None
        # What the cache knows of a commit stays true, and in an outage each request is retried for many seconds.
        if _COMMIT.fullmatch(self.revision or "") and (cached := _cached(self.name, filename, self.revision)):
            return cached if isinstance(cached, Path) else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except (OSError, HFValidationError) as error:
            # A Hub or a proxy that refuses us is no reason to ignore what we already have.
            if cached := _cached(self.name, filename, self.revision):
                return cached if isinstance(cached, Path) else None
            self._raise_unless_missing(filename, error)
            return None

    def _raise_unless_missing(self, filename: str, error: Exception) -> None:
        """Explains a failed download, unless the Hub's answer means only that there is no such file."""
        name = self.name
        # `LocalEntryNotFoundError` says only that the request failed and the cache lacks the file.
        status = _status_of(error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error)
        if isinstance(error, RevisionNotFoundError):
            raise InputError(f"{name} has no revision {self.revision}. Check --model_revision.") from None
        if isinstance(error, GatedRepoError):
            raise HubOutage(
                f"{name} is a gated model. Accept its licence at https://huggingface.co/{name}, and set HF_TOKEN to a "
                "token of the same account, or run `hf auth login`."
            ) from None
        # The Hub also answers 401 for a model that does not exist, and some mirrors answer 403 for a missing file.
        if not isinstance(error, RepositoryNotFoundError) and (status == 401 or (status == 403 and filename == CONFIG)):
            raise HubOutage(
                f"{name} is not a folder, and the Hugging Face Hub denies access to it ({status}). Check the name, "
                "that HF_TOKEN may read that model, and that any proxy or mirror allows it."
            ) from None
        if not (isinstance(error, HFValidationError) or status in (401, 403, 404, 410)):
            cause = error.__cause__ or error
            reason = getattr(cause, "strerror", None) or _status_of(cause) or type(cause).__name__
            raise HubOutage(
                f"Cannot download {filename} of {name} ({reason}). Check the network, the proxy, and that HF_HOME is a "
                "writable folder with free space, or try again if the Hub is down. On a host with no internet, first "
                "run the prepare command where there is."
            ) from None

    def first_of(self, *filenames: str) -> Path | None:
        """Returns the first of these files that exists. In an outage, a later one that is in the cache will do."""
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

    def record(self) -> RunRecord:
        """Returns the record of the run that made the model, or {} if it has none or an outage hides it."""
        try:
            return read_record(self.file(RECORD))
        except HubOutage:
            if not constants.HF_HUB_OFFLINE:
                log.warning(
                    "The Hub cannot be reached, so any settings that %s was exported with are unknown", self.name
                )
            return {}

    def optional_file(self, filename: str) -> Path | None:
        """Works as `file`, but returns None in an outage."""
        try:
            return self.file(filename)
        except HubOutage:
            return None

    def config(self) -> Any:
        from transformers import CONFIG_MAPPING  # An ONNX export does without transformers, which takes seconds.

        path = self.file(CONFIG)
        fields = read_json(path) if path else {}
        require_supported(self.name, fields if isinstance(fields, dict) else {})
        former = _FORMER_KEYS.get(fields["model_type"], {})
        fields = {old: fields[new] for new, old in former.items() if new in fields} | without_paths(fields)
        if fields["model_type"] in LLAMAS:
            # generation_config.json may list more end tokens than config.json does. In the config, they are exported.
            generation = read_json(path) if (path := self.optional_file("generation_config.json")) else None
            if isinstance(generation, dict) and generation.get("eos_token_id") is not None:
                fields["eos_token_id"] = generation["eos_token_id"]
        try:
            config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields, name_or_path=self.name)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"transformers refuses the config.json of {self.name} ({first_line(error)}). Fix that option, or "
                "choose another model."
            ) from None
        if config.model_type not in GENERATIVE:
            config.num_labels = 2  # A start and an end, even if the model was last a classifier.
        return config

    def weight_files(self) -> list[Path]:
        path = self.first_of(*_WEIGHT_FILES)
        if path is None:
            raise self._no_weights()
        if path.suffix != ".json":
            return [path]
        if not isinstance(weight_map := read_fields(path).get("weight_map"), dict):
            raise InputError(f"{path} has no weight_map. Copy or download the model again.")
        names = {require_file_name(name, path) for name in weight_map.values()}
        shards = {name: self.file(name) for name in sorted(names)}
        if missing := [name for name, shard in shards.items() if shard is None]:
            raise InputError(f"{path} lists {missing[0]}, which is missing. Copy or download the model again.")
        return [shard for shard in shards.values() if shard]

    def digest(self) -> str:
        return fingerprint([sha256_of(path) for path in (self.file(CONFIG), *self.weight_files()) if path])

    def tokenizer(self) -> Any:
        if not (self._folder or self.revision):
            if (path := self.first_of(TOKENIZER_CONFIG, CONFIG)) is None:
                raise InputError(
                    f"Cannot load a tokenizer from {self.name}: it is not a folder, and the Hugging Face Hub did not "
                    "serve it. Check the spelling of --tokenizer_name, or set HF_TOKEN for a private model."
                )
            return ModelFiles(self.name, path.parent.name).tokenizer()
        files, outage = self._tokenizer_files()
        try:
            return load_tokenizer(self.name, files)
        except InputError as error:
            raise outage or error from None

    def _tokenizer_files(self) -> tuple[dict[str, Path], HubOutage | None]:
        """Finds the tokenizer's files. After an outage, which it returns too, it looks only in the cache."""
        files: dict[str, Path] = {}
        outage = None
        for filename in TOKENIZER_FILES:
            stored_as = _fast_tokenizer_name(files.get(TOKENIZER_CONFIG)) if filename == FAST_TOKENIZER else filename
            try:
                path = _cached(self.name, stored_as, self.revision) if outage else self.file(stored_as)
            except HubOutage as error:
                outage, path = error, None
            if isinstance(path, Path):
                files[filename] = path
        return files, outage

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


def h5_files_behind(config: Any) -> list[Path]:
    """Finds the h5 files from which transformers may have loaded the model that has this config."""
    if not (name := config.name_or_path):
        return []
    if (place := Path(name)).is_file():
        return [place]
    if not place.is_dir() and isinstance(cached := _cached(name, CONFIG, getattr(config, "_commit_hash", None)), Path):
        place = cached.parent
    return sorted(place.glob("tf_model*.h5"))


def _cached(name: str, filename: str, revision: str | None) -> Path | bool:
    """Returns the file's path in the Hub's cache, True if it is cached as missing, or False if it is unknown."""
    try:
        path = try_to_load_from_cache(name, filename, revision=revision)
    except HFValidationError:
        return False
    return Path(path) if isinstance(path, str) else path is not None


def _fast_tokenizer_name(tokenizer_config: Path | None) -> str:
    """Returns the name of the model's tokenizer.json. A few models have one for each release of transformers."""
    from transformers.tokenization_utils_base import get_fast_tokenizer_file

    listed = read_fields(tokenizer_config).get("fast_tokenizer_files") if tokenizer_config else None
    if not (tokenizer_config and isinstance(listed, list)):
        return FAST_TOKENIZER
    return get_fast_tokenizer_file([require_file_name(name, tokenizer_config) for name in listed])


def _status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _find_copy(cache_dirs: Sequence[Path], name: str, revision: str | None, *, weights: bool) -> Path | None:
    """Returns the folder of an intact copy, which is named after its commit, or None."""
    for home in (_home(cache_dir, name, has) for cache_dir in cache_dirs for has in dict.fromkeys([weights, True])):
        commits = _commits(home)
        commit = revision if revision in [path.name for path in list_folder(home)] else commits.get(revision or "main")
        if commit and _is_usable(home / commit):
            return home / commit
    return None


def _is_usable(copy: Path) -> bool:
    """Tells whether the copy exists and matches its checksums. An old copy has none, and is trusted."""
    if (copy / CHECKSUMS).exists() and not is_intact(copy):
        log.warning("%s is damaged, so it is not used. The prepare command replaces it", copy)
        return False
    return copy.is_dir()


def _commits(home: Path) -> dict[str, str]:  # by revision, such as `main`
    return read_json(home / _REVISIONS) if (home / _REVISIONS).is_file() else {}


def _home(cache_dir: Path, name: str, weights: bool) -> Path:
    """Returns the folder that holds a model's copies, one for each commit."""
    plain = re.sub(r"[^A-Za-z0-9.-]+", "--", name)[-80:]
    return cache_dir / ("models" if weights else "tokenizers") / f"{plain}-{fingerprint([FORMAT_VERSION, name])[:8]}"
