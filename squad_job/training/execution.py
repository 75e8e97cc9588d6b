"""How this device runs the model: the layout of a batch, the precision, and tracing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from squad_job import runtime
from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.model.dropout import Dropout, hashed_mask, philox_mask
from squad_job.model.families import FAMILIES, OVERFLOW_IN_FP16


@dataclass(frozen=True)
class Execution:
    batching: str
    precision: str
    max_length: int
    xla: bool = False
    eager: bool = False
    # Threads that share one op wait for each other at its end. With a second lane, they have other work to go on with.
    lanes: int = 1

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
        if (config.precision, precision) == ("auto", "fp16") and model_type in OVERFLOW_IN_FP16:
            precision = "fp32"
        xla = batching != "padded" and not config.skip_xla and not config.eager
        has_threads = not runtime.on_gpu() and tf.config.threading.get_intra_op_parallelism_threads() != 1
        lanes = 2 if batching == "flat" and has_threads and not config.eager else 1
        return cls(batching, precision, config.max_seq_length, xla, config.eager, lanes)

    @property
    def compiles_each_shape(self) -> bool:
        """In `flat`, whose shapes never repeat, XLA only draws the dropout masks."""
        return self.xla and self.batching == "packed"

    def dropout(self, key: tf.Tensor | None, override: float | None) -> Dropout:
        return Dropout(key, override, partial(hashed_mask, xla=self.xla) if self.batching == "flat" else philox_mask)

    def traced(self, function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
        if self.eager:
            return lambda *arguments: function(*tf.nest.map_structure(tf.convert_to_tensor, arguments))
        return tf.function(function, input_signature=signature, autograph=False)

    def for_each_lane(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a stretch that every lane runs. It is traced and optimised once."""
        if self.lanes == 1:
            return self.compiled(function)
        return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a stretch of a traced function that has no collective: one inside XLA would hang."""
        return tf.function(function, jit_compile=True, autograph=False) if self.compiles_each_shape else function
