"""Makes the methods that the settings turn on."""

from squad_job.config import Config
from squad_job.errors import InputError
from squad_job.methods.badam import BAdam
from squad_job.methods.base import Method
from squad_job.methods.distillation import Distillation
from squad_job.methods.lora import Lora
from squad_job.model.model_types import STOCK_GENERATIVE
from squad_job.tasks.base import Task

_METHODS: tuple[type[Method], ...] = (Distillation, Lora, BAdam)


def load_methods(settings: Config, task: Task) -> list[Method]:
    chosen = [kind for kind in _METHODS if getattr(settings, kind.switch)]
    if chosen and task.source.config.model_type in STOCK_GENERATIVE:
        raise InputError(
            f"--{chosen[0].switch} is for extractive models and Llama's family, but {task.source.name} is neither. "
            "Drop the flag, or choose another --model."
        )
    return [kind(settings, task) for kind in chosen]
