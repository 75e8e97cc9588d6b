"""Scores the model on the held-out sets while it trains."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from squad_job.config.groups import ANSWER_TAGS
from squad_job.data.question_sets import QuestionSet
from squad_job.evaluation.confidence import Calibration
from squad_job.evaluation.results import Results, combined, led_by_first
from squad_job.inference.answering import decode_set
from squad_job.inference.run_windows import SetOutputs
from squad_job.inference.runner import Runner
from squad_job.tasks.base import Task


class Evaluation:
    """Keeps the outputs of the model as it is now, so that no set is run twice at one step.

    `run` is `run_windows` on this cluster. `earlier` is a calibration of the same weights, which holds if the questions
    are too few to fit another.
    """

    def __init__(
        self,
        task: Task,
        runner: Runner,
        sets: list[QuestionSet],
        run: Callable[..., SetOutputs],
        earlier: Calibration | None = None,
    ) -> None:
        self.task, self._runner, self._sets, self._run, self._earlier = task, runner, sets, run, earlier
        self._outputs: dict[tuple[str, bool], SetOutputs] = {}
        self._results: dict[str, Results] = {}

    def model_changed(self) -> None:
        self._outputs, self._results = {}, {}

    def validation_tags(self) -> dict[str, float]:
        """Returns the first set's `val_*` metrics. Every rank calls it."""
        return self._outputs_of(self._sets[0], answering=self._runner.validates_as_it_answers).validation

    def run_all_sets(self) -> None:
        """Gets the outputs that the methods below decode. Every rank calls it, but only rank 0 can call those."""
        for each in self._sets:
            self._outputs_of(each, answering=True)

    def results(self) -> dict[str, Results]:
        if not self._results:
            decoded = {each.name: self._decoded(each) for each in self._sets}
            if self._earlier and not decoded[self._sets[0].name].fitting.has_enough:
                decoded = {name: replace(each, calibration=self._earlier) for name, each in decoded.items()}
            self._results = led_by_first(decoded)
        return self._results

    def evaluation_tags(self) -> dict[str, float]:
        """Returns the `eval_*` metrics of all sets."""

        def tags_of(results: Results) -> dict[str, float]:
            usual = {key.lower(): value for key, value in results.scores.items()}
            return {key: value for key, value in usual.items() if f"eval_{key}" in ANSWER_TAGS} | results.own_scores

        by_set = {name: tags_of(each) for name, each in self.results().items()}
        return {f"eval_{key}": value for key, value in combined(by_set).items()}

    def scored_answers(self) -> list[dict[str, Any]]:
        """Returns the first set's answers with their scores, or none on a rank that has not decoded them."""
        return self._results[self._sets[0].name].scored_answers() if self._results else []

    def _decoded(self, questions: QuestionSet) -> Results:
        return decode_set(self.task, questions, self._outputs[questions.name, True].outputs)

    def _outputs_of(self, questions: QuestionSet, *, answering: bool) -> SetOutputs:
        if (key := (questions.name, answering)) not in self._outputs:
            self._outputs[key] = self._run(self._runner, questions.windows, answering=answering)
        return self._outputs[key]


class OutOfFold(Evaluation):
    """Scores a run that trains on every question, by the answers that its folds gave. It runs no model."""

    def __init__(self, *arguments: Any, answers: Mapping[str, Results], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._answers = answers

    def validation_tags(self) -> dict[str, float]:
        return {}

    def run_all_sets(self) -> None:
        pass

    def _decoded(self, questions: QuestionSet) -> Results:
        return replace(
            self._answers[questions.name],
            caveats=questions.caveats,
            seen=questions.seen,
            compute_metrics=self.task.compute_metrics,
        )
