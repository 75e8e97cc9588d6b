"""A model's logits for some questions, in a file that needs neither the model nor its tokenizer to be decoded."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from squad_job.config.paths import slug
from squad_job.data.examples import Example
from squad_job.errors import InputError
from squad_job.runtime.files import require_known_version, whole_file
from squad_job.tasks.extractive.decoding import WindowLogits

FORMAT_VERSION = 1
_FORMAT = "squad_job logits"
_KEY_BYTES = 16


def question_key(example: Example) -> bytes:
    """Logits depend on neither the id nor the answers."""
    return hashlib.sha256(json.dumps([example.question, example.context]).encode()).digest()[:_KEY_BYTES]


@dataclass(frozen=True)
class SavedLogits:
    model: str
    model_sha256: str
    settings: dict[str, Any]  # for decoding, from the model's own run
    by_key: dict[bytes, list[WindowLogits]]

    def write_into(self, folder: Path) -> None:
        """Under a name from its content, so that it never takes the place of other logits."""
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
        metadata = {"format": _FORMAT, "format_version": str(FORMAT_VERSION), "sha256": _digest(arrays)}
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
                require_known_version(path, int(metadata["format_version"]), FORMAT_VERSION)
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
