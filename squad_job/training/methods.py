"""Finds a run's methods by name, so that training depends on none of them."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

from squad_job.training.learning import Learning, Visits
from squad_job.training.question_sets import QuestionSet
from squad_job.training.task import Batches
from squad_job.training.workbench import Workbench

_TURNED_ON_BY = {"distillation": "teacher", "lora": "lora_rank", "badam": "badam_switch_steps"}


class Method(ABC):
    """Every rank makes it before the data is read, so its constructor is the place for cheap checks."""

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self.contents: dict[str, Any] = {}  # of files that it reads, which a resume must keep

    @abstractmethod
    def applied_to(self, learning: Learning) -> Learning:
        """While the data is still being prepared, so the batcher has only a sample of the windows."""

    def with_data(self, batcher: Batches, train: QuestionSet, visits: Visits) -> Batches:
        """Takes the batcher of all the windows."""
        return batcher


def load_methods(bench: Workbench) -> list[Method]:
    bench.require_workable_settings()
    names = [name for name, setting in _TURNED_ON_BY.items() if getattr(bench.config, setting)]
    return [importlib.import_module(f"squad_job.methods.{name}").METHOD(bench) for name in names]
