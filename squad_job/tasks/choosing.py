"""Picks the task for a model."""

from squad_job.model.model_types import GENERATIVE
from squad_job.model.source import Source
from squad_job.tasks.base import Task
from squad_job.tasks.extractive import Extractive
from squad_job.tasks.multi_span import MultiSpan


def task_class_of(source: Source, multi_span: bool | None = None) -> type[Task]:
    """Returns the task for a model: by default, the one that it was trained for."""
    if source.config.model_type not in GENERATIVE:
        return MultiSpan if (source.is_multi_span if multi_span is None else multi_span) else Extractive
    from squad_job.tasks.generative import Generative  # It imports TensorFlow.

    return Generative
