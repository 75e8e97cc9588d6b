"""The Task seam: examples to windows to batches, and then to a loss or to answers.

An ONNX export answers through a task too, so only the methods that build a graph may import TensorFlow.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from squad_job.config import Config
from squad_job.config.groups import TaskSettings
from squad_job.config.paths import cache_dir_of
from squad_job.data.cache.windows import Windowing
from squad_job.data.examples import Example
from squad_job.data.reading.reader import Labels
from squad_job.data.shapes import Grids
from squad_job.errors import InputError
from squad_job.evaluation.results import Results
from squad_job.model.source import Source

if TYPE_CHECKING:
    from squad_job.model.kernels.dropout import Dropout
    from squad_job.model.kernels.execution import Execution
    from squad_job.model.weights import Model


class Batches(Protocol):
    """Makes batches from chosen windows. A batch has a grid of `ids`, and `lengths` that count its real tokens."""

    @property
    def windows(self) -> Any: ...

    @property
    def grids(self) -> Grids | None: ...

    def __call__(self, chosen: np.ndarray) -> Any: ...

    def resized(self, batch_size: int, grids: Grids | None) -> Batches: ...

    def over(self, windows: Any) -> Batches:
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
    validation_graph: Any = None  # the traced function that `validate` runs


class Task(ABC):
    """Its constructor refuses settings that cannot work."""

    name: ClassVar[str]
    family: ClassVar[str]  # as --task has it
    labels: ClassVar[Labels]
    tags: ClassVar[Sequence[str]]  # those that can judge the best model
    pipeline_tag: ClassVar[str]  # for the model card
    must_be_allowed_no_answer: ClassVar[bool]  # whether it always answers without --version_2_with_negative

    def __init__(
        self,
        source: Source,
        settings: TaskSettings,
        compute_loss: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
    ) -> None:
        self.source, self.settings = source, settings
        self.compute_loss, self.compute_metrics = compute_loss, compute_metrics
        if (longest := source.longest_window) and settings.max_seq_length > longest:
            raise InputError(
                f"--max_seq_length is {settings.max_seq_length}, but {source.name} has positions for {longest} tokens. "
                f"Use {longest} or less."
            )
        self._require_workable()

    @classmethod
    def default_settings(cls, source: Source) -> dict[str, Any]:
        """For those that the user has left alone. They take the place of any that the model's own run had."""
        return {}

    @classmethod  # noqa: B027
    def require_scorers(cls) -> None:
        """Before a job that will need scores."""

    @abstractmethod
    def _require_workable(self) -> None: ...

    @property
    @abstractmethod
    def auto_class(self) -> str:
        """PyTorch's class for the export."""

    @property
    @abstractmethod
    def windowing(self) -> Windowing:
        """Makes the windows of questions that are answered or scored."""

    @property
    def training_windowing(self) -> Windowing:
        return self.windowing

    def needed_window(self, examples: Sequence[Example]) -> int:
        """Returns the --max_seq_length that these training questions need, if the user gives none."""
        return self.settings.max_seq_length

    @abstractmethod
    def advice_on(self, windows: Any) -> Iterable[str]:
        """Each goes on from "Among the questions, "."""

    def advice_on_training(self, examples: Sequence[Example], windows: Any) -> Iterable[str]:
        return self.advice_on(windows)

    @abstractmethod
    def blind_loss(self, windows: Any) -> float:
        """Of a model that finds every choice as likely as any other."""

    @abstractmethod
    def batcher(self, execution: Execution, windows: Any, batch_size: int, grids: Grids | None) -> Batches: ...

    def evaluation_batcher(self, execution: Execution, windows: Any, batch_size: int) -> Batches:
        return self.batcher(execution, windows, batch_size, execution.evaluation_grids(batch_size))

    def start_head(self, model: Model) -> None:  # noqa: B027
        """Before training, and after the run has noted the weights that it starts from."""

    @abstractmethod
    def objective(self, model: Model, execution: Execution) -> Objective: ...

    @abstractmethod
    def inference(self, model: Model, execution: Execution) -> Inference: ...

    @abstractmethod
    def results(self, examples: Sequence[Example], windows: Any, outputs: list[Any]) -> Results: ...

    def execution(self, settings: Config, *, training: bool) -> Execution:
        from squad_job.model.architectures.base import own_architecture
        from squad_job.model.kernels.execution import Execution

        config = self.source.config
        execution = Execution.choose(settings, config.model_type, self.settings.max_seq_length, training=training)
        architecture = own_architecture(config) if execution.batching == "packed" else None
        fused_sizes = architecture.fused_sizes if architecture else None
        return replace(execution, fused_sizes=fused_sizes, cache_dir=cache_dir_of(settings))
