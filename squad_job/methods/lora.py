"""LoRA and PiSSA: low-rank adapters learn in place of dense layers' weight matrices.

A layer gives `x @ W + scale * (x @ A) @ B`. PiSSA also subtracts the product of the factors' initial values, A0 and B0,
so W is always the base model's own.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.config import Config
from squad_job.config.paths import without_folders
from squad_job.errors import InputError
from squad_job.methods.base import LearningPlan, Method, Trainable
from squad_job.model.architectures.base import own_architecture
from squad_job.model.export import Exporter
from squad_job.model.files.manifest import ADAPTER
from squad_job.model.files.tensors import read_versioned, write_tensors
from squad_job.model.kernels.operands import Pair, to_fp32
from squad_job.model.model_types import DECODERS
from squad_job.model.weights import Model, Weight
from squad_job.runtime import watchdog
from squad_job.runtime.files import write_json
from squad_job.tasks.base import Task

FORMAT_VERSION = 1
_PEFT_PREFIX = "base_model.model."
# The default targets in a model that is not one of our architectures.
_QUERY_AND_VALUE = ("query", "value", "q_lin", "v_lin", "query_proj", "value_proj", "q", "v")


class _Adapter:
    def __init__(self, target: Weight, rank: int, scale: float, *, pissa: bool) -> None:
        self.module = target.name.removesuffix(".weight")
        self.target, self._rank, self._scale, self._pissa = target, rank, scale, pissa
        inputs, outputs = target.variable.shape
        self._a, self._a0 = (tf.Variable(tf.zeros([inputs, size])) for size in (rank, rank * pissa))
        self._b, self._b0 = (tf.Variable(tf.zeros([size, outputs])) for size in (rank, rank * pissa))
        self.variables = [self._a, self._b, self._a0, self._b0]  # A0 and B0 are PiSSA's initial values, or empty.
        names = [f"{self.module}.lora_{factor}.weight" for factor in "AB"]
        self.factors = [Weight(n, v, transposed=True) for n, v in zip(names, (self._a, self._b), strict=True)]

    def initialise(self, random: np.random.RandomState) -> None:
        if self._pissa:
            left, values, right = np.linalg.svd(to_fp32(self.target.variable).numpy(), full_matrices=False)
            roots = np.sqrt(values[: self._rank] / self._scale)
            self._a0.assign(self._a.assign(left[:, : self._rank] * roots))
            self._b0.assign(self._b.assign(roots[:, None] * right[: self._rank]))
        else:  # As peft does: B starts at zero.
            bound = self._a.shape[0] ** -0.5
            self._a.assign(random.uniform(-bound, bound, self._a.shape).astype(np.float32))
        watchdog.progress()

    def change(self) -> Pair:
        """Returns two factors, [inputs, rank] and [rank, outputs], whose product is the change to the matrix."""
        a, b = self._plain_factors()
        return a, b * self._scale

    def gradients(self, d_matrix: tf.Tensor) -> list[tf.Tensor]:
        """Returns the gradients of A and B, from that of the merged weight matrix."""
        d_a, d_b = tf.matmul(d_matrix, self._b, transpose_b=True), tf.matmul(self._a, d_matrix, transpose_a=True)
        return [self._scale * d_a, self._scale * d_b]

    def as_plain_lora(self) -> dict[str, np.ndarray]:
        return {factor.name: value.numpy().T for factor, value in zip(self.factors, self._plain_factors(), strict=True)}

    def _plain_factors(self) -> Pair:
        """Returns A and B as plain LoRA. For PiSSA they are `[A, A0]` and `[B; -B0]`, of twice the rank."""
        if not self._pissa:
            return self._a, self._b
        return tf.concat([self._a, self._a0], 1), tf.concat([self._b, -self._b0], 0)

    def restore(self, tensors: dict[str, np.ndarray]) -> None:
        a, b = (tensors[factor.name].T for factor in self.factors)
        self._a.assign(a[:, : self._rank])
        self._b.assign(b[: self._rank])
        if self._pissa:
            self._a0.assign(a[:, self._rank :])
            self._b0.assign(-b[self._rank :])


class Adapters(Trainable):
    """Trains the adapters and the head. Checkpoints and `adapter/` hold them in peft's format."""

    def __init__(self, model: Model, settings: Config, revision: str | None) -> None:
        targets = _targets(model, settings.model_name_or_path, settings)
        super().__init__(model)
        assert settings.lora_rank
        rank, pissa = settings.lora_rank, settings.lora_init == "pissa"
        alpha = settings.lora_alpha or rank
        self._seed = settings.seed
        self._adapters = [_Adapter(target, rank, alpha / rank, pissa=pissa) for target in targets]
        self._head = [weight for weight in model.weights if model.is_in_head(weight)]
        self.weights = [*(factor for adapter in self._adapters for factor in adapter.factors), *self._head]
        self._attach()
        self._peft_config = {
            "base_model_name_or_path": without_folders(settings.model_name_or_path),
            "revision": revision,
            "task_type": "CAUSAL_LM" if model.config.model_type in DECODERS else "QUESTION_ANS",
            "peft_type": "LORA",
            "r": rank * (2 if pissa else 1),
            "lora_alpha": alpha * (2 if pissa else 1),
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": [adapter.module for adapter in self._adapters],
            "modules_to_save": list(model.head) or None,
            "inference_mode": True,
        }

    def _attach(self) -> None:
        for adapter in self._adapters:
            adapter.target.adapter = adapter.change

    def begin(self) -> None:
        random = np.random.RandomState(self._seed)
        for adapter in self._adapters:
            adapter.initialise(random)

    def snapshot(self, exporter: Exporter | None = None) -> Callable[[Path], None]:
        tensors = {name: value for adapter in self._adapters for name, value in adapter.as_plain_lora().items()}
        tensors |= {weight.name: weight.stored() for weight in self._head}

        def write(folder: Path) -> None:
            write_json(folder / "adapter_config.json", self._peft_config)
            named = {_PEFT_PREFIX + name: value for name, value in tensors.items()}
            write_tensors(folder / ADAPTER, named, format_version=str(FORMAT_VERSION))

        return write

    def load(self, checkpoint: Path) -> None:
        stored = read_versioned(checkpoint / ADAPTER, FORMAT_VERSION)
        tensors = {name.removeprefix(_PEFT_PREFIX): value for name, value in stored.items()}
        for adapter in self._adapters:
            adapter.restore(tensors)
        for weight in self._head:
            weight.restore(tensors[weight.name])

    def write_extras(self, output: Path) -> None:
        self.snapshot()(output / "adapter")

    def shared_variables(self) -> list[tf.Variable]:
        factors = [variable for adapter in self._adapters for variable in adapter.variables]
        return [*factors, *(weight.variable for weight in self._head)]


class MergedAdapters(Adapters):
    """Trains adapters for a transformers model, which has no adapter layers and may be called between any two steps.

    Its weight matrices are kept merged, and the factors' gradients follow from theirs.
    """

    def _attach(self) -> None:
        self._matrices = [adapter.target.variable for adapter in self._adapters]
        self._base_matrices = [tf.Variable(matrix, trainable=False) for matrix in self._matrices]

    def sources(self, phase: int) -> list[tf.Variable]:
        return [*self._matrices, *(weight.variable for weight in self._head)]

    def gradients(self, gradients: list[Any]) -> list[Any]:
        pairs = zip(self._adapters, gradients, strict=False)
        return [*(g for adapter, d_w in pairs for g in adapter.gradients(d_w)), *gradients[len(self._adapters) :]]

    @tf.function(autograph=False)  # One graph merges after a step and after a resume, so both round alike.
    def update_model(self) -> None:
        for matrix, base, adapter in zip(self._matrices, self._base_matrices, self._adapters, strict=True):
            matrix.assign(base + tf.matmul(*adapter.change()))

    def shared_variables(self) -> list[tf.Variable]:
        return [*super().shared_variables(), *self._base_matrices]


class Lora(Method):
    switch = "lora_rank"

    def __init__(self, settings: Config, task: Task) -> None:
        super().__init__(settings, task)
        self._revision = task.source.revision

    def applied_to(self, plan: LearningPlan, model: Model) -> LearningPlan:
        kind = Adapters if model.stock is None else MergedAdapters
        return replace(plan, trainable=kind(model, self._settings, self._revision))


def _targets(model: Model, name: str, settings: Config) -> list[Weight]:
    """Returns the weight matrices to adapt. As in peft, a target matches the end of a module's name in PyTorch."""
    dense = {
        weight.name.removesuffix(".weight"): weight
        for weight in model.weights
        if weight.transposed and weight.variable.shape.rank == 2
        if not model.is_in_head(weight)
    }

    def matching(ending: str) -> set[str]:
        return {module for module in dense if ending == "all" or f".{module}".endswith(f".{ending}")}

    asked = [ending for target in settings.lora_targets for ending in target.split(",") if ending]
    architecture = own_architecture(model.config)
    chosen = set().union(*map(matching, asked or (architecture.adapted if architecture else _QUERY_AND_VALUE)))
    if (unmatched := [ending for ending in asked if not matching(ending)]) or not chosen:
        endings = dict.fromkeys(re.sub(r".*\.\d+\.", "", module) for module in dense)
        problem = f"--lora_targets {unmatched[0]} matches no dense layer of" if asked else "No query layer is found in"
        raise InputError(
            f"{problem} {name}. Give --lora_targets all, or the ends of these names: {', '.join(endings)}."
        )
    targets = [weight for module, weight in dense.items() if module in chosen]
    smallest = min(targets, key=lambda weight: min(weight.variable.shape))
    if (settings.lora_rank or 0) > (size := min(smallest.variable.shape)):
        raise InputError(f"--lora_rank is {settings.lora_rank}, above the size of {smallest.name}. Use {size} or less.")
    return targets


METHOD = Lora
