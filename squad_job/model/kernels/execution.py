"""How this device runs the model: the layout of a batch, the precision, and tracing."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.config.groups import SpeedSettings
from squad_job.data.order import BatchSplit
from squad_job.data.shapes import Grids, evaluation_grids, one_row_grids, training_grids
from squad_job.errors import InputError
from squad_job.model.kernels.compiling import Graph, Program, jit, named
from squad_job.model.kernels.cpu import library
from squad_job.model.kernels.cpu.kernels import CpuKernels
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.gpu.fused import verdicts
from squad_job.model.kernels.gpu.fused.kernels import FusedKernels
from squad_job.model.kernels.gpu.fused.variants import LayerSizes
from squad_job.model.kernels.gpu.kernels import GpuKernels
from squad_job.model.kernels.gradients import freezing, frozen_among
from squad_job.model.kernels.operands import DTYPES
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.kernels.transfer import Staged, as_tensors
from squad_job.model.model_types import OVERFLOW_IN_FP16, UNCOMPILED, has_own_architecture, own_types, require_batching
from squad_job.runtime import devices

# Set to 1, it gives a CPU the compiled `padded` of a GPU, which is slower there.
COMPILE_PADDED_VARIABLE = "SQUAD_JOB_COMPILE_PADDED"
_WITHOUT_CHECKPOINTING = "Drop the flag, and trade --per_gpu_batch_size for --gradient_accumulation_steps."


@dataclass(frozen=True)
class Execution:
    batching: str  # the value of --batching, or "portable" for an ONNX export
    precision: str
    max_length: int
    xla: bool = False
    eager: bool = False
    # Parts of a micro-batch that run side by side on a CPU, so that threads have other work while they wait for an op.
    lanes: int = 1
    static_shapes: bool = False
    checkpointing: bool = False
    on_gpu: bool = False  # All ranks use rank 0's value, so that they see a request at the same step.
    instruction_set: str | None = None  # overrides the one that the `cpu` back end would choose
    fused_sizes: LayerSizes | None = None  # None if the fused kernels do not support the model
    cache_dir: Path | None = None  # caches the result of checking those kernels on each kind of GPU

    @classmethod
    def choose(cls, settings: SpeedSettings, model_type: str, max_length: int, *, training: bool) -> "Execution":
        require_batching(settings.batching, model_type)
        batching, on_gpu = settings.batching, devices.on_gpu()
        if batching == "auto":
            batching = "padded" if not has_own_architecture(model_type) else "packed" if on_gpu else "flat"
        precision = choose_precision(settings, model_type, training=training)
        xla = not settings.skip_xla and not settings.eager
        lanes = 1
        if batching == "flat" and not on_gpu:
            library.warn_if_missing()
            if not settings.eager:  # Each lane holds a copy of the gradients, so only many threads justify four.
                lanes = 4 if devices.op_threads() >= 16 else min(devices.op_threads(), 2)
        on_device = on_gpu or os.environ.get(COMPILE_PADDED_VARIABLE) == "1"
        static = batching == "packed" or (batching == "padded" and xla and on_device and model_type not in UNCOMPILED)
        if training and settings.gradient_checkpointing and batching == "padded":
            raise InputError(
                f"--gradient_checkpointing needs --batching flat or packed, which serve {', '.join(own_types())}, but "
                f"this {model_type} model would run padded. "
                + ("Drop --batching padded." if has_own_architecture(model_type) else _WITHOUT_CHECKPOINTING)
            )
        checkpointing = settings.gradient_checkpointing
        return cls(batching, precision, max_length, xla, settings.eager, lanes, static, checkpointing, on_gpu)

    @property
    def compiles_each_shape(self) -> bool:
        return self.xla and self.static_shapes

    @property
    def is_fused(self) -> bool:
        """Whether the fused GPU kernels run. Each rank decides for its own device, and lays out its batches to suit."""
        if not (self.fused_sizes and self.compiles_each_shape and self.batching == "packed"):
            return False
        return verdicts.may_fuse(self.fused_sizes, self.precision, self.cache_dir)

    @property
    def has_one_row(self) -> bool:
        """Whether all of a batch's windows lie end to end."""
        return self.batching == "flat" or self.is_fused

    @property
    def kernels(self) -> Kernels:
        """The implementation of the model's ops (matmul, attention, norms) that suits this way of running."""
        dtype = DTYPES[self.precision]
        if self.compiles_each_shape:
            return FusedKernels(dtype) if self.is_fused else GpuKernels(dtype)
        # A stock model takes only AdamW from the back end.
        suits_cpu = self.batching in ("flat", "padded") and dtype != tf.float16 and not devices.on_gpu()
        if suits_cpu and (name := self.instruction_set or library.chosen()) != library.PLAIN:
            return CpuKernels(dtype, library.load(name), devices.op_threads())
        return Kernels(dtype)

    @property
    def uses_xla(self) -> bool:
        return self.compiles_each_shape or self._compiles_masks

    @property
    def _compiles_masks(self) -> bool:
        return self.xla and self.batching == "padded" and not self.static_shapes

    def layer(self, function: Callable[..., Any], *, gradients: bool) -> Callable[..., Any]:
        """Wraps a layer, `function(*inputs, **fixed)`, so that identical layers share one trace, which takes seconds.

        It also applies gradient checkpointing. Only those `inputs` that a tape watches get gradients.
        """

        def traced(function: Callable[..., Any]) -> Callable[..., Any]:
            return function if tf.executing_eagerly() else tf.function(function, autograph=False)

        @cache
        def without_gradients_for(frozen: tuple[bool, ...]) -> Callable[..., Any]:
            shared = traced(lambda *inputs, **fixed: freezing(function, frozen, *inputs, **fixed))
            return partial(self.kernels.recomputed, shared) if self.checkpointing else shared

        if not gradients:
            return traced(function)
        return lambda *inputs, **fixed: without_gradients_for(frozen_among(inputs))(*inputs, **fixed)

    @property
    def steps_ahead(self) -> int:
        """How many updates Python may queue before it reads an earlier one's result. A CPU's `flat` gains nothing."""
        return 2 if self.on_gpu else int(self.static_shapes)

    @property
    def can_overlap(self) -> bool:
        """Whether the backward pass can be split into programs, which run while earlier gradients are allreduced."""
        return self.on_gpu and self.compiles_each_shape and self.batching == "packed"

    @property
    def batches_ahead(self) -> int:
        """How many updates' batches are copied ahead. A copy to a GPU waits for all the updates that are queued."""
        return 4 if self.on_gpu else 1

    def training_grids(self, lengths: np.ndarray, split: BatchSplit, steps: float) -> Grids | None:
        """Chooses the few [rows, width] shapes that training compiles, or None if shapes may vary freely."""
        if not self.static_shapes:
            return None
        sizes = {"batch_size": split.batch_size, "ranks": split.ranks, "max_length": self.max_length}
        micro_batches = steps * split.accumulation
        if self.is_fused:
            return one_row_grids(lengths, passes=micro_batches, **sizes)
        return training_grids(lengths, passes=micro_batches, shared_rows=self.batching == "packed", **sizes)

    def evaluation_grids(self, batch_size: int) -> Grids | None:
        """Returns evaluation's shapes. Fused and unfused ranks get the same batches, so they can split a data set."""
        if not self.static_shapes:
            return None
        grids = evaluation_grids(batch_size, self.max_length, shared_rows=self.batching == "packed")
        return replace(grids, joins_rows=self.is_fused)

    def dropout(self, keys: tf.Tensor | None, override: float | None, update_key: tf.Tensor | None = None) -> Dropout:
        return Dropout(keys, override, self._compiles_masks, update_key=update_key)

    def traced(self, function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
        """Traces a function. TensorFlow's graph optimiser takes seconds, so it is off for `flat` and under XLA."""
        if self.eager:
            return lambda *arguments: function(*as_tensors(arguments))
        if self.uses_xla:
            devices.wake_xla()
        optimised = not self.compiles_each_shape and self.batching != "flat"
        # With open shapes, XLA would take a layer's inputs for constants, and compile again for every batch.
        return Graph(function, None if self.static_shapes else signature, optimised=optimised)

    def for_each_lane(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that every lane runs, so that it is traced and optimised once."""
        if self.lanes == 1:
            return function
        return tf.function(named(function, "lane"), autograph=False, experimental_attributes={"_noinline": True})

    def compiled(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Compiles one piece of a traced function with XLA, if shapes are static."""
        return jit(function, name) if self.compiles_each_shape else function

    def program(self, function: Callable[..., Any], name: str, signature: Sequence[Any]) -> Callable[..., Any]:
        """Compiles a whole function where shapes are static, and otherwise traces it. Pass arrays through `stage`."""
        if self.compiles_each_shape:
            return Program(function, name)
        return self.traced(function, signature)

    def stage(self, *arrays: Any) -> tuple[Any, ...]:
        """Turns NumPy arrays into a traced function's arguments. With XLA, they reach the device in one transfer."""
        return (Staged.of(arrays),) if self.compiles_each_shape else as_tensors(arrays)


def choose_precision(settings: SpeedSettings, model_type: str, *, training: bool) -> str:
    if settings.precision != "auto":
        return settings.precision
    fastest = devices.fastest_precision(training=training)
    return "fp32" if fastest == "fp16" and model_type in OVERFLOW_IN_FP16 else fastest
