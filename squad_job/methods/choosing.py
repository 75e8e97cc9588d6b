"""Makes the methods that the settings turn on."""

from squad_job.config import Config
from squad_job.methods.badam import BAdam
from squad_job.methods.base import Method
from squad_job.methods.distillation import Distillation
from squad_job.methods.lora import Lora
from squad_job.runtime.cluster import Cluster
from squad_job.tasks.base import Task

_METHODS: tuple[type[Method], ...] = (Distillation, Lora, BAdam)


def load_methods(settings: Config, task: Task, cluster: Cluster) -> list[Method]:
    return [kind(settings, task, cluster) for kind in _METHODS if getattr(settings, kind.switch)]
