"""Answers questions with one model. `evaluate`, `predict` and the `Trainer`'s methods of those names all come here."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.data.question_sets import DataPreparation, QuestionSets
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import Selection
from squad_job.evaluation.results import Results, combined
from squad_job.inference.answerer import Answerer
from squad_job.inference.caveats import with_caveats
from squad_job.inference.evaluator import Evaluator
from squad_job.inference.fitness import load_fit_model
from squad_job.model.source import Source
from squad_job.model.weights import Model
from squad_job.runtime.cluster import Cluster
from squad_job.tasks.choosing import resolve_settings, task_for

Select = Callable[[Labels], Selection]  # reads the questions, with their answers as a task needs them


@dataclass(frozen=True)
class Answered:
    settings: Config  # as they were resolved
    questions: QuestionSets
    results: Mapping[str, Results]  # by set on rank 0, and empty on the others
    trained_with: dict[str, Any] = field(default_factory=dict)

    @property
    def scores(self) -> dict[str, float]:
        return combined({name: each.scores for name, each in self.results.items()})


@dataclass(frozen=True)
class OneModel:
    asked: Config
    source: Source
    cluster: Cluster
    model: Model | None = None  # Without one, it is loaded from the source once the questions have been read.
    compute_metrics: Callable[..., dict[str, float]] | None = None

    @property
    def model_type(self) -> str:
        return self.source.config.model_type

    def answer(self, select: Select, *, cached: bool = True) -> Answered:
        """Every rank calls it."""
        source, cluster = self.source, self.cluster
        task_class = cluster.on_every_rank(lambda: task_for(self.asked, source))
        with closing(DataPreparation(lambda: select(task_class.labels), cluster)) as questions:
            has_unanswerable = questions.without_windows.has_unanswerable
            if has_unanswerable is not None:
                cluster.on_rank_zero(task_class.require_scorers)
            settings = cluster.on_every_rank(lambda: resolve_settings(self.asked, source, has_unanswerable))
            task = cluster.on_every_rank(lambda: task_class(source, settings, compute_metrics=self.compute_metrics))
            if cached:
                questions.start_tokenizing(task.windowing, settings)
            model = self.model or load_fit_model(source, cluster, settings)
            data = with_caveats(
                questions.finish() if cached else questions.tokenized_in_memory(task.windowing), (), task
            )
        evaluator = Evaluator.of(task, model, task.execution(settings, training=False), cluster, settings)
        return Answered(
            settings, data, Answerer(task, evaluator, data.held_out, cluster).results(), source.trained_with
        )

    def write_own_files(self, staging: Path, folder: Path) -> None:
        """One model has none. An ensemble does."""
