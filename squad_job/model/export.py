"""Writes a model as a folder that PyTorch's transformers loads."""

import copy
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from squad_job.model.end_tokens import generation_config
from squad_job.model.files.tensors import WEIGHTS, write_tensors
from squad_job.model.files.tokenizers import without_regex_warning
from squad_job.model.model_types import GENERATIVE
from squad_job.model.weights import Model, copies_of
from squad_job.runtime.files import read_json, write_json


class Exporter:
    def __init__(self, model: Model, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer

    def snapshot(self) -> Callable[[Path], None]:
        """Returns a function that writes the model as it is now, whatever happens to it meanwhile."""
        tensors = copies_of(self._model.weights)

        def write(folder: Path) -> None:
            self.write_all_but_weights(folder)
            write_tensors(folder / WEIGHTS, tensors)

        return write

    def write_all_but_weights(self, folder: Path) -> None:
        for name, content in self._fixed_files.items():
            (folder / name).write_bytes(content)

    @cached_property
    def _fixed_files(self) -> dict[str, bytes]:
        """The config and tokenizer files' bytes, made once. We write them, as their libraries hide a full disk."""
        config = copy.deepcopy(self._model.config)
        config.architectures = [self._model.pytorch_class]
        config.dtype = "float32"
        with tempfile.TemporaryDirectory() as folder:
            if config.model_type in GENERATIVE:
                generation = generation_config(config, self._tokenizer)
                write_json(Path(folder, "generation_config.json"), generation)
                config.eos_token_id = generation.get("eos_token_id")  # for programs that read only config.json
            config.save_pretrained(folder)
            if len(self._tokenizer) > 100_000:  # transformers never mistakes a smaller vocabulary for Mistral's.
                saved = Path(folder, "config.json")
                write_json(saved, without_regex_warning(read_json(saved)))
            self._tokenizer.save_pretrained(folder)
            # Left to its own default, transformers 5 would give ALBERT and others no token types.
            settings = Path(folder, "tokenizer_config.json")
            write_json(settings, read_json(settings) | {"model_input_names": self._tokenizer.model_input_names})
            return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
