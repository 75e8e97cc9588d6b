"""The Task seam: examples to windows to batches, then to a loss or to answers. Each module of `tasks` has one."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from squad_job.config import Config
from squad_job.data.cache import Windowing
from squad_job.data.examples import Example
from squad_job.data.reader import Labels
from squad_job.data.shapes import Grids
from squad_job.data.tokens import TextEncoder
from squad_job.errors import InputError
from squad_job.evaluation.results import Results
from squad_job.model.dropout import Dropout
from squad_job.model.families import GENERATIVE
from squad_job.training.execution import Execution
from squad_job.training.parts import Parts


class Batches(Protocol):
    """Makes batches from chosen windows. A batch has a grid of `ids`, and `lengths` that count its real tokens."""

    @property
    def windows(self) -> Any: ...

    def __call__(self, chosen: np.ndarray) -> Any: ...

    def over(self, windows: Any) -> "Batches":
        """The same, for other windows."""

    def passes(self, chosen: np.ndarray) -> list[list[np.ndarray]]:
        """The passes that these windows take, each as lanes that run side by side. A lane indexes `chosen`."""

    def evaluation_batches(self) -> list[np.ndarray]:
        """All the windows, in the same batches at any number of ranks."""

    def one_of_each_shape(self) -> list[Any]:
        """Batches to compile with. Where one graph serves every shape, there is one. The last is not empty."""


class Measured(NamedTuple):
    loss_sum: Any
    totals: Any  # as `totals.py` lays them out


class Objective(Protocol):
    """What the step minimises, inside its graph."""

    @property
    def spec(self) -> Any:
        """The signature of a batch."""

    @property
    def metric_names(self) -> Sequence[str]: ...

    def __call__(self, batch: Any, dropout: Dropout) -> Measured: ...


class Outcome(NamedTuple):
    outputs: list[Any]  # one for each window
    totals: np.ndarray
    finite: bool


@dataclass(frozen=True)
class Inference:
    """What the model does with one held-out batch. Where one pass serves both ends, the two functions are one."""

    batcher: Callable[[Any, int], Batches]  # from the windows and a batch size
    validate: Callable[[Any], Outcome]
    answer: Callable[[Any], Outcome]
    metric_names: Sequence[str]
    validation_graph: Any  # the traced function that `validate` runs


class Task(ABC):
    name: ClassVar[str]
    labels: ClassVar[Labels]
    tags: ClassVar[Sequence[str]]  # those that can judge the best model
    pipeline_tag: ClassVar[str]  # for the model card
    must_be_allowed_no_answer: ClassVar[bool]  # whether it always answers without --version_2_with_negative

    def __init__(self, model_config: Any, tokenizer: Any, encoder: TextEncoder, parts: Parts) -> None:
        self._model_config, self._tokenizer, self._encoder, self._parts = model_config, tokenizer, encoder, parts

    @property
    @abstractmethod
    def auto_class(self) -> str:
        """PyTorch's class for the export."""

    def with_defaults(self, config: Config, trained_with: dict[str, Any]) -> Config:
        return config

    def require_workable(self, config: Config) -> None:  # noqa: B027
        """Before any data is read."""

    def require_scoring(self) -> None:  # noqa: B027
        """Before a run that will need scores."""

    @abstractmethod
    def windowing(self, config: Config) -> Windowing: ...

    def advice(self, config: Config) -> Iterable[str]:
        return ()

    @abstractmethod
    def advice_on(self, windows: Any, config: Config) -> Iterable[str]:
        """Each goes on from "Among the questions, "."""

    def changes_since_1_0(self, windows: Any) -> Iterable[str]:
        """How these windows differ from those that release 1.0.0 made of the same examples."""
        return ()

    @abstractmethod
    def blind_loss(self, windows: Any) -> float:
        """Of a model that finds every choice as likely as any other."""

    @abstractmethod
    def batcher(self, execution: Execution, windows: Any, batch_size: int, grids: Grids | None) -> Batches: ...

    @abstractmethod
    def objective(self, model: Any, execution: Execution) -> Objective: ...

    @abstractmethod
    def inference(self, model: Any, execution: Execution, config: Config) -> Inference: ...

    @abstractmethod
    def results(self, examples: Sequence[Example], windows: Any, outputs: list[Any], config: Config) -> Results: ...


def task_for(config: Config, model_type: str) -> type[Task]:
    """Found by name, so that training depends on no task."""
    name = "generative" if model_type in GENERATIVE else "extractive"
    if config.task not in ("auto", name):
        others = "T5 or GPT-2" if config.task == "generative" else "an encoder such as BERT"
        raise InputError(
            f"--task is {config.task}, but {config.model_name_or_path} ({model_type}) is for the {name} task. Drop "
            f"--task, or choose {others}."
        )
    return importlib.import_module(f"squad_job.tasks.{name}").TASK
