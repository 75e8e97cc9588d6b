"""Defines a task, which turns examples into windows and batches, and the model's outputs into a loss or answers.

An ONNX export answers through a task too, so only the methods that build a graph may import TensorFlow.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from squad_job.config import Config
from squad_job.config.groups import TaskSettings
from squad_job.config.paths import cache_dir_of
from squad_job.data.cache import Windowing
from squad_job.data.examples import Example
from squad_job.data.reading.reader import Labels
from squad_job.data.shapes import Grids
from squad_job.data.windows import Batcher
from squad_job.errors import InputError
from squad_job.evaluation.results import Results
from squad_job.model.model_types import family_of
from squad_job.model.source import Source
from squad_job.runtime.plugins import plugin_names

if TYPE_CHECKING:
    from squad_job.model.kernels.dropout import Dropout
    from squad_job.model.kernels.execution import Execution
    from squad_job.model.weights import Model

# A batch's totals are one vector, summed over micro-batches, ranks and steps:
# [loss sum, loss terms, metric terms, *metric sums]. This is the number of entries before the metric sums.
LEADING = 3
# The longest window for a model with no maximum length, such as T5. Its attention's memory grows with the square.
LONGEST_UNLIMITED_WINDOW = 2048


def means(totals: np.ndarray, metric_names: Sequence[str], prefix: str) -> dict[str, float]:
    """Turns totals into the mean loss and metrics, under tags such as `val_loss`."""
    loss_sum, loss_terms, metric_terms, *sums = totals
    loss = {f"{prefix}_loss": float(loss_sum / loss_terms)} if loss_terms else {}
    pairs = zip(metric_names, sums, strict=True) if metric_terms else ()
    return loss | {f"{prefix}_{name}": float(total / metric_terms) for name, total in pairs}


class Measured(NamedTuple):
    loss_sum: Any
    totals: Any  # see LEADING


class Objective(Protocol):
    """Computes the loss that the step minimises, and the metrics, inside the step's graph."""

    @property
    def spec(self) -> Any:
        """Returns a batch's tensor specs, for tracing."""

    @property
    def metric_names(self) -> Sequence[str]: ...

    def __call__(self, batch: Any, dropout: Dropout) -> Measured: ...


class Outcome(NamedTuple):
    outputs: list[Any]  # one for each window
    totals: np.ndarray
    finite: bool


@dataclass(frozen=True)
class Inference:
    """Runs the model on one held-out batch. If one forward pass serves both, `validate is answer`."""

    batcher: Callable[[Any, int], Batcher]  # from the windows and a batch size
    validate: Callable[[Any], Outcome]
    answer: Callable[[Any], Outcome]
    metric_names: Sequence[str]
    validation_graph: Any = None  # the traced function that `validate` runs


class Task(ABC):
    """Turns examples into windows, batches, a loss and answers. The constructor refuses settings that cannot work."""

    name: ClassVar[str]  # for the model card and calibration.json.
    family: ClassVar[str]  # "extractive" or "generative": the kind of model, and so of settings, that it takes
    labels: ClassVar[Labels]
    tags: ClassVar[Sequence[str]]  # the metrics that --metric_for_best_model may name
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
        """Returns the task's defaults for settings that were not given. They override those of the model's own run."""
        return {}

    @classmethod  # noqa: B027
    def require_scorers(cls) -> None:
        """Refuses a job that will need scores, if the libraries that compute them are missing."""

    @abstractmethod
    def _require_workable(self) -> None:
        """Refuses the settings that this task cannot work with."""

    @property
    @abstractmethod
    def auto_class(self) -> str:
        """Names the transformers class that loads the exported model in PyTorch."""

    @property
    @abstractmethod
    def windowing(self) -> Windowing:
        """Returns what tokenizes the questions that are answered or scored."""

    @property
    def training_windowing(self) -> Windowing:
        return self.windowing

    def needed_window(self, examples: Sequence[Example]) -> int:
        """Returns the --max_seq_length that these training questions need, if the user gives none."""
        return self.settings.max_seq_length

    @abstractmethod
    def advice_on(self, windows: Any) -> Iterable[str]:
        """Yields warnings about a set's windows. Each continues the words "Among the questions, "."""

    @abstractmethod
    def advice_on_training(self, examples: Sequence[Example], windows: Any) -> Iterable[str]:
        """Yields such warnings for the training set. They go on the model card, so they quote none of its text."""

    @abstractmethod
    def blind_loss(self, windows: Any) -> float:
        """Returns the loss of a model whose predictions are uniform."""

    @abstractmethod
    def batcher(self, execution: Execution, windows: Any, batch_size: int, grids: Grids | None) -> Batcher: ...

    def evaluation_batcher(self, execution: Execution, windows: Any, batch_size: int) -> Batcher:
        return self.batcher(execution, windows, batch_size, execution.evaluation_grids(batch_size))

    def start_head(self, model: Model) -> None:  # noqa: B027
        """Initialises the head just before training, after the run has hashed its starting weights."""

    @abstractmethod
    def objective(self, model: Model, execution: Execution) -> Objective:
        """Returns the forward pass with its loss, for the training step."""

    @abstractmethod
    def inference(self, model: Model, execution: Execution) -> Inference: ...

    @abstractmethod
    def results(self, examples: Sequence[Example], windows: Any, outputs: list[Any]) -> Results:
        """Decodes the answers, from what `inference` has given for each window."""

    def execution(self, settings: Config, *, training: bool) -> Execution:
        """Chooses how the model runs on this device: its batching, precision and kernels."""
        from squad_job.model.architectures.base import own_architecture
        from squad_job.model.kernels.execution import Execution

        config = self.source.config
        execution = Execution.choose(settings, config.model_type, self.settings.max_seq_length, training=training)
        architecture = own_architecture(config) if execution.batching == "packed" else None
        fused_sizes = architecture.fused_sizes if architecture else None
        return replace(execution, fused_sizes=fused_sizes, cache_dir=cache_dir_of(settings))


def task_name_of(source: Source, asked: str = "auto") -> str:
    """Returns the task that --task names, or else the one that the model was trained for, or else its type's."""
    usual = family_of(source.config.model_type)
    return next(name for name in (asked, source.trained_with.get("task", "auto"), usual) if name != "auto")


def task_class_of(source: Source, settings: Config | None = None) -> type[Task]:
    """Imports the package of the model's task, and returns its `TASK`. --multi_span varies the extractive task."""
    settings = settings or Config()
    name = task_name_of(source, settings.task)
    if name == "extractive" and (source.is_multi_span if settings.multi_span is None else settings.multi_span):
        name = "multi_span"
    if name not in plugin_names("tasks"):
        raise InputError(f"{source.name} was trained for the task {name!r}, which this install lacks. Upgrade it.")
    return importlib.import_module(f"{__package__}.{name}.task").TASK
