"""How this device runs the model: the layout of a batch, the precision, and tracing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job import runtime
from squad_job.config import Config
from squad_job.data.batches import Batch, make_batch
from squad_job.data.windows import Windows
from squad_job.errors import InputError
from squad_job.model.families import FAMILIES
from squad_job.model.forward import Forward


@dataclass(frozen=True)
class Execution:
    batching: str
    precision: str
    max_length: int
    xla: bool = False
    eager: bool = False

    @classmethod
    def choose(cls, config: Config, model_type: str, *, training: bool) -> "Execution":
        batching = config.batching
        if batching == "auto":
            batching = "padded" if model_type not in FAMILIES else "packed" if runtime.on_gpu() else "flat"
        elif batching != "padded" and model_type not in FAMILIES:
            raise InputError(
                f"--batching {batching} serves {', '.join(FAMILIES)}, but this model is {model_type}. "
                "Use --batching padded."
            )
        precision = runtime.fastest_precision(training=training) if config.precision == "auto" else config.precision
        xla = batching == "packed" and not config.skip_xla
        return cls(batching, precision, config.max_seq_length, xla, config.eager)

    def forward(self, model: Any) -> Forward:
        return Forward(model, batching=self.batching, precision=self.precision, max_length=self.max_length)

    def batch(self, windows: Windows, chosen: np.ndarray, batch_size: int) -> Batch:
        return make_batch(windows, chosen, batching=self.batching, batch_size=batch_size, max_length=self.max_length)

    def traced(self, function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
        if self.eager:
            return lambda *arguments: function(*tf.nest.map_structure(tf.convert_to_tensor, arguments))
        return tf.function(function, input_signature=signature, autograph=False)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a stretch of a traced function that has no collective: one inside XLA would hang."""
        return tf.function(function, jit_compile=True, autograph=False) if self.xla and not self.eager else function
