"""Writes a model as a folder that PyTorch's transformers loads."""

import copy
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from squad_job.files import read_json, write_json
from squad_job.model.weights import Weight, named_weights
from squad_job.places import WEIGHTS


class Exporter:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer, self._weights = model, tokenizer, named_weights(model)

    def snapshot(self) -> Callable[[Path], None]:
        """Returns a function that writes the model as it is now, whatever happens to it meanwhile."""
        tensors = copies_of(self._weights)

        def write(folder: Path) -> None:
            for name, content in self._fixed_files.items():
                (folder / name).write_bytes(content)
            write_tensors(folder / WEIGHTS, tensors)

        return write

    @cached_property
    def _fixed_files(self) -> dict[str, bytes]:
        """These never change during a run, and the libraries that write them hide a full disk's error."""
        config = copy.deepcopy(self._model.config)
        config.architectures = [type(self._model).__name__.removeprefix("TF")]
        config.dtype = "float32"
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)
            # Left to its own default, transformers 5 would give ALBERT and others no token types.
            described = Path(folder, "tokenizer_config.json")
            write_json(described, read_json(described) | {"model_input_names": self._tokenizer.model_input_names})
            return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def copies_of(weights: Sequence[Weight]) -> dict[str, np.ndarray]:
    return {weight.name: weight.stored() for weight in weights}


def write_tensors(path: Path, tensors: dict[str, np.ndarray], **metadata: str) -> None:
    for name, value in tensors.items():  # In place, so that no second copy of them all is held.
        tensors[name] = np.asarray(value, order="C")
    try:
        save_file(tensors, path, metadata={"format": "pt"} | metadata)
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(os.strerror(int(number[1])) if number else str(error)) from error
    # safetensors makes its file private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
