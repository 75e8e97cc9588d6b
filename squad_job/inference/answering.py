"""Answers questions with one model. `evaluate`, `predict`, `serve`, `Predictor` and `Trainer` all come here."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.roles import require_settings_of
from squad_job.data.question_sets import Questions, QuestionSet, QuestionSets
from squad_job.data.reading.reader import Labels
from squad_job.data.selection import Selection
from squad_job.errors import InputError
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.results import Results, combined, led_by_first
from squad_job.inference.calibrations import choose_calibration, own_calibration, require_confidence
from squad_job.inference.caveats import with_caveats, with_caveats_of_results
from squad_job.inference.loaded_model import LoadedModel
from squad_job.inference.run_windows import Workers
from squad_job.model.source import open_source
from squad_job.resolving import head_mismatch, raised_limits, resolve_settings, task_for
from squad_job.runs.lineage import Lineage
from squad_job.tasks.base import Task

log = logging.getLogger(__name__)

Select = Callable[[Labels], Selection]  # reads the questions, with their answers as a task needs them
Changes = tuple[tuple[str, Any], ...]  # settings that hold for one call
_KEPT_TASKS = 32


@dataclass(frozen=True)
class Answered:
    settings: Config  # as they were resolved
    questions: QuestionSets
    results: Mapping[str, Results]  # by set
    trained_with: dict[str, Any] = field(default_factory=dict)
    raised_limits: dict[str, int] = field(default_factory=dict)  # the settings that have followed the data

    @property
    def scores(self) -> dict[str, float]:
        return combined({name: each.scores for name, each in self.results.items()})

    def calibrated(self, calibration: Calibration | None) -> "Answered":
        """Returns the same answers with their confidences, and with --min_confidence applied."""
        confidence: dict[str, Any] = {"calibration": calibration, "min_confidence": self.settings.min_confidence}
        return replace(self, results=led_by_first({n: replace(each, **confidence) for n, each in self.results.items()}))


class AnsweringModel:
    """Reads questions, resolves the settings for them, runs their windows and decodes the answers."""

    def __init__(
        self,
        asked: Config,
        loaded: LoadedModel,
        own: Calibration | None,  # the model's own, which --calibration overrides
        lineage: Lineage,
        workers: Workers,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
    ) -> None:
        self.asked, self.source, self.workers = asked, loaded.source, workers
        self._loaded, self._own_calibration, self._compute_metrics = loaded, own, compute_metrics
        self._task_class = task_for(asked, self.source)
        self.calibration = choose_calibration(asked, own, self._task_class.name)
        self.model_type: str = self.source.config.model_type
        self.trained_on, self._open_limits = lineage.trained_on, lineage.open_limits
        self._resolved = lru_cache(_KEPT_TASKS)(self._resolve)

    @classmethod
    def open(cls, asked: Config, workers: Workers) -> "AnsweringModel":
        """Opens the model that the settings name. Its weights are loaded when it first answers."""
        source = open_source(asked, allow_onnx=True)
        model = cls(asked, LoadedModel(source), own_calibration(source), Lineage.of(asked, source), workers)
        if mismatch := head_mismatch(asked, source):
            raise InputError(mismatch)
        return model

    def answer(self, select: Select, *, cached: bool = True, changes: Changes = ()) -> Answered:
        """Answers the selected questions. With `cached`, their windows are kept on the disk."""
        selection = select(self._task_class.labels)
        settings, _ = self._resolved(selection.has_unanswerable, changes)
        limits = raised_limits(settings, self.source, self._open_limits, selection.whole_files)
        settings, task = self._resolved(selection.has_unanswerable, (*changes, *limits.items()))

        data = QuestionSets.of(selection)
        if cached:
            with closing(Questions(lambda: selection, data, settings, task.windowing)) as questions:
                questions.start_tokenizing()
                run = self.workers.load(self._loaded, settings)
                data = questions.open(questions.wait())
        else:
            run = self.workers.load(self._loaded, settings)
            data = data.tokenized_in_memory(selection, task.windowing)
        data = with_caveats(data, task, self.trained_on)

        results = {each.name: decode_set(task, each, run(each.windows)) for each in data.held_out}
        if self.asked.null_score_diff_threshold == "best" and (own := self._own_calibration):  # One set gave both.
            results = {
                name: replace(each, threshold_contexts=frozenset(own.contexts_among(each.examples)))
                for name, each in results.items()
            }
        return Answered(settings, data, results, self.source.trained_with, limits).calibrated(self.calibration)

    def with_caveats(self, set_name: str, results: Results) -> Results:
        """Adds the caveats of questions that were answered from passages, of which `answer` has seen only those."""
        return with_caveats_of_results(set_name, results, self.trained_on)

    def task_with(self, changes: Changes) -> Task:
        """Returns the task that would answer unlabelled questions under these changes."""
        return self._resolved(None, changes)[1]

    def write_own_files(self, staging: Path, folder: Path) -> None:
        """Writes nothing, unlike an `Ensemble`, which saves its members' logits beside the results."""

    def _resolve(self, has_unanswerable: bool | None, changes: Changes) -> tuple[Config, Task]:
        if has_unanswerable is not None:
            self._task_class.require_scorers()
        asked = replace(self.asked, **dict(changes))
        require_settings_of(self._task_class.family, asked)
        require_confidence(asked.min_confidence, self.calibration)
        settings = resolve_settings(asked, self.source, has_unanswerable)
        if "max_seq_length" in dict(changes) and "doc_stride" not in dict(changes):  # as transformers' pipeline did
            settings = replace(settings, doc_stride=min(settings.doc_stride, settings.max_seq_length // 2))
        return settings, self._task_class(self.source, settings, compute_metrics=self._compute_metrics)


def decode_set(task: Task, questions: QuestionSet, outputs: list[Any]) -> Results:
    """Decodes a set's outputs into answers, and attaches its warnings and the ids that the model was trained on."""
    results = task.results(questions.examples, questions.windows, outputs)
    return replace(results, task=task.name, caveats=questions.caveats, seen=questions.seen)
