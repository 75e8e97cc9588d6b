"""Reads and writes an ensemble's files: each member's logits, and ensemble.json with the fitted weights."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from squad_job.config.paths import identity_of, slug
from squad_job.data.examples import Example
from squad_job.data.overlap import HASH_LENGTH, unpacked
from squad_job.errors import InputError
from squad_job.runtime.files import read_json, require_known_version, whole_file, write_json
from squad_job.tasks.extractive.decoding import WindowLogits

LOGITS_VERSION = 1
ENSEMBLE_VERSION = 1
NAME = "ensemble.json"
_FORMAT = "squad_job logits"
_KEY_BYTES = 16


def question_key(example: Example) -> bytes:
    """Hashes a question and its context, since its logits depend on neither its id nor its answers."""
    return hashlib.sha256(json.dumps([example.question, example.context]).encode()).digest()[:_KEY_BYTES]


def short_hash(example: Example) -> str:
    return question_key(example).hex()[:HASH_LENGTH]


@dataclass(frozen=True)
class SavedLogits:
    model: str
    model_sha256: str
    settings: dict[str, Any]  # for decoding, from the model's own run
    by_key: dict[bytes, list[WindowLogits]]

    def write_into(self, folder: Path) -> None:
        """Writes the file under a name from its content, so that it never replaces other logits."""
        self.write(folder / f"{slug(Path(self.model).name)}-{_digest(self._arrays())[:8]}.safetensors")

    def _arrays(self) -> dict[str, np.ndarray]:
        windows = [(number, window) for number, own in enumerate(self.by_key.values()) for window in own]
        return {
            "questions": np.frombuffer(b"".join(self.by_key), np.uint8).reshape(-1, _KEY_BYTES),
            "windows": np.array([(n, w.position, len(w.offsets), w.logits.shape[1]) for n, w in windows], np.int32),
            "offsets": np.concatenate([window.offsets for _, window in windows]),
            "logits": np.concatenate([window.logits for _, window in windows], 1),
        }

    def write(self, path: Path) -> None:
        arrays = self._arrays()
        metadata = {"format": _FORMAT, "format_version": str(LOGITS_VERSION), "sha256": _digest(arrays)}
        metadata["about"] = json.dumps(
            {"model": self.model, "model_sha256": self.model_sha256, "settings": self.settings}
        )
        with whole_file(path) as partial:
            partial.write_bytes(save({name: np.ascontiguousarray(each) for name, each in arrays.items()}, metadata))

    @classmethod
    def read(cls, path: Path) -> "SavedLogits":
        try:
            with safe_open(path, framework="np") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise ValueError("it holds something else")
                require_known_version(path, int(metadata["format_version"]), LOGITS_VERSION)
                arrays = {name: file.get_tensor(name) for name in ("questions", "windows", "offsets", "logits")}
            if metadata["sha256"] != _digest(arrays):
                raise ValueError("it does not match its checksum")
            about = json.loads(metadata["about"])
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise InputError(
                f"Cannot read saved logits from {path} ({error}). Give a file from an ensemble's logits folder, or the "
                "model's folder."
            ) from None
        keys, rows = [key.tobytes() for key in arrays["questions"]], arrays["windows"]
        offsets = np.split(arrays["offsets"], np.cumsum(rows[:-1, 2]))
        logits = np.split(arrays["logits"], np.cumsum(rows[:-1, 3]), 1)
        by_key: dict[bytes, list[WindowLogits]] = {key: [] for key in keys}
        for (number, position), *own in zip(rows[:, :2].tolist(), offsets, logits, strict=True):
            by_key[keys[number]].append(WindowLogits(position, *own))
        return cls(about["model"], about["model_sha256"], about["settings"], by_key)


def _digest(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class FittedEnsemble:
    members: list[str]
    weights: list[float]
    member_sha256: list[str]
    fitted_on: str
    scores: dict[str, float]  # on those questions
    question_marks: str  # the `short_hash` of each, joined. The file has this key.

    def ids_seen(self, examples: Sequence[Example]) -> set[str]:
        seen = unpacked(self.question_marks)
        return {example.id for example in examples if short_hash(example) in seen}

    def write(self, staging: Path, folder: Path) -> None:
        """Writes the file, with the members' paths from its final `folder` too, so that they can move together."""
        nearby = [os.path.relpath(name, folder) if Path(name).is_absolute() else None for name in self.members]
        write_json(staging / NAME, {"format_version": ENSEMBLE_VERSION} | asdict(self) | {"relative_members": nearby})

    @classmethod
    def find(cls, name: str) -> "FittedEnsemble | None":
        """Reads an ensemble.json, if `name` is that file, or a folder that holds it and no model."""
        path = Path(name)
        if path.is_dir() and not (path / "config.json").exists():
            path /= NAME
        if path.suffix.lower() != ".json" or not path.is_file():
            return None
        saved = read_json(path)
        try:
            require_known_version(path, saved["format_version"], ENSEMBLE_VERSION)
            fit = cls(**{declared.name: saved[declared.name] for declared in fields(cls)})
            kinds = get_type_hints(cls).items()
            kinds_hold = all(isinstance(getattr(fit, field), get_origin(kind) or kind) for field, kind in kinds)
            if not (kinds_hold and fit.members and len(fit.members) == len(fit.weights)):
                raise TypeError
            nearby = [name and str(path.parent / name) for name in saved["relative_members"]]
            pairs = zip(nearby, fit.members, strict=True)
            return replace(
                fit, members=[identity_of(near) if near and Path(near).exists() else far for near, far in pairs]
            )
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{path} is not an {NAME} with a weight for each member. Run --fit_ensemble again."
            ) from None
