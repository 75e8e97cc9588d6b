"""BAdam: one layer learns at a time, from the top one down, with a new optimizer each time. The head always learns."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.methods.base import LearningPlan, Method, Trainable
from squad_job.model.export import Exporter
from squad_job.model.files.tensors import read_versioned, write_tensors
from squad_job.model.kernels.operands import to_fp32
from squad_job.model.layers import layers_of
from squad_job.model.weights import Model, Weight
from squad_job.tasks.base import Task

FORMAT_VERSION = 1
_BLOCK = "block.safetensors"
Block = dict[str, Weight]  # by the name within the layer


class Blocks(Trainable):
    """Trains one layer at a time. The optimizer updates a single layer's worth of stand-ins, copied to each in turn.

    A layer may lack a part of the top one, as ModernBERT's first does. That stand-in then gets no gradient.
    If the model's own weights are 16-bit, the stand-ins are the active layer's float32 master copy.
    """

    has_phases = True

    def __init__(self, model: Model, switch_steps: int) -> None:
        super().__init__(model)
        self._switch_steps = switch_steps
        self._blocks = _blocks_of(model)
        self._head = [weight for weight in self.weights if model.is_in_head(weight)]
        self._stand_ins = {name: _stand_in(name, weight) for name, weight in self._blocks[0].items()}
        self.weights = [*self._stand_ins.values(), *self._head]
        self._active: Block = {}  # the layer that is learning

    def phase(self, update: int) -> int:
        return update // self._switch_steps % len(self._blocks)

    def enter(self, update: int) -> bool:
        if self._active is not (block := self._blocks[self.phase(update)]):
            self._active = block
            for name, weight in block.items():
                self._stand_ins[name].variable.assign(to_fp32(weight.variable))
        return update % self._switch_steps == 0

    def sources(self, phase: int) -> list[tf.Variable]:
        """Returns the phase's layer's variables, then the head's. A stand-in fills in for any that the layer lacks."""
        return [weight.variable for weight in (*(self._stand_ins | self._blocks[phase]).values(), *self._head)]

    def gradients(self, gradients: list[Any]) -> list[Any]:
        return list(map(to_fp32, gradients))

    def update_model(self) -> None:
        for name, weight in self._active.items():
            weight.variable.assign(tf.cast(self._stand_ins[name].variable, weight.variable.dtype))

    def snapshot(self, exporter: Exporter) -> Callable[[Path], None]:
        """Saves the active layer in float32 too if the model is 16-bit, as a rounded copy would not resume exactly."""
        write_model = exporter.snapshot()
        rounded = [(name, weight) for name, weight in self._active.items() if weight.variable.dtype != tf.float32]
        masters = {weight.name: self._stand_ins[name].stored() for name, weight in rounded}

        def write(folder: Path) -> None:
            write_model(folder)
            if masters:
                write_tensors(folder / _BLOCK, masters, format_version=str(FORMAT_VERSION))

        return write

    def load(self, checkpoint: Path) -> None:
        super().load(checkpoint)
        self._active = {}
        if (checkpoint / _BLOCK).is_file():
            masters = read_versioned(checkpoint / _BLOCK, FORMAT_VERSION)
            self._active = next(block for block in self._blocks if any(each.name in masters for each in block.values()))
            for name, weight in self._active.items():
                self._stand_ins[name].restore(masters[weight.name] if weight.name in masters else weight.stored())

    def shared_variables(self) -> list[tf.Variable]:
        return [*super().shared_variables(), *(weight.variable for weight in self._stand_ins.values())]

    def layout(self) -> Any:
        """Adds the number of the layer that the stand-ins hold, if they hold any."""
        return super().layout(), next((n for n, block in enumerate(self._blocks) if block is self._active), None)

    def take_layout(self, layout: Any) -> None:
        types, number = layout
        super().take_layout(types)
        self._active = {} if number is None else self._blocks[number]


def _stand_in(name: str, weight: Weight) -> Weight:
    """Makes the float32 copy of a layer's weight that the optimizer updates in its place."""
    # A caller's optimizer exempts weights from decay by their variables' names.
    variable = tf.Variable(to_fp32(weight.variable), name=weight.variable.name.split(":")[0])
    return replace(weight, name=f"block.{name}", variable=variable, may_downcast=False)


def _blocks_of(model: Model) -> list[Block]:
    """Groups the trainable weights by layer, from the top layer down."""
    named = {model.short_name(weight.name): weight for weight in model.trainable_weights}
    layers = (
        {name.removeprefix(f"{layer}."): weight for name, weight in named.items() if name.startswith(f"{layer}.")}
        for layer in reversed(layers_of(model))
    )
    blocks = list(filter(None, layers))
    shapes = [{(name, tuple(weight.variable.shape)) for name, weight in block.items()} for block in blocks]
    if len(shapes) < 2 or not all(each <= shapes[0] for each in shapes):
        raise InputError(
            "--badam_switch_steps needs two or more trainable layers of one shape to switch between, and this model "
            "lacks them. Drop the flag, or use --lora_rank."
        )
    return blocks


class BAdam(Method):
    switch = "badam_switch_steps"

    def __init__(self, settings: Config, task: Task) -> None:
        super().__init__(settings, task)
        if task.source.config.model_type == "albert":
            raise InputError(
                "ALBERT uses one layer again and again, so --badam_switch_steps has nothing to switch between. Drop "
                "the flag, or use --lora_rank."
            )

    def applied_to(self, plan: LearningPlan, model: Model) -> LearningPlan:
        return replace(plan, trainable=Blocks(model, self._settings.badam_switch_steps or 1))


METHOD = BAdam
