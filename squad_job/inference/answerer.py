"""The one way from windows to answers and scores. While the model stays as it is, no pass is made twice."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from squad_job.config.groups import ANSWER_TAGS
from squad_job.data.question_sets import QuestionSet
from squad_job.evaluation.confidence.calibration import Calibration
from squad_job.evaluation.results import Results, combined, led_by_first
from squad_job.inference.runner import Pass, Runner
from squad_job.runtime.cluster import Cluster
from squad_job.tasks.base import Task


class Answerer:
    """The model's scores on the held-out sets, as it stands now. Every rank calls it, and gets the same answers."""

    def __init__(
        self, task: Task, runner: Runner, sets: list[QuestionSet], cluster: Cluster, earlier: Calibration | None = None
    ) -> None:
        """`earlier` is a calibration of the same weights. It holds if the questions are too few to fit another."""
        self._earlier = earlier
        self._task, self._runner, self._cluster = task, runner, cluster
        self._sets = {questions.name: questions for questions in sets}
        self._first = sets[0].name
        self.between_rounds: Callable[[], None] = lambda: None  # A long pass calls it every few seconds.
        self._passes: dict[tuple[str, bool], Pass] = {}
        self._results: dict[str, Results] = {}  # on rank 0

    def model_changed(self) -> None:
        self._passes, self._results = {}, {}

    def validation_tags(self) -> dict[str, float]:
        return self._pass(self._first, answering=self._runner.validates_as_it_answers).validation

    def evaluation_tags(self) -> dict[str, float]:
        def tags_of(results: Results) -> dict[str, float]:
            usual = {key.lower(): value for key, value in results.scores.items()}
            return {key: value for key, value in usual.items() if f"eval_{key}" in ANSWER_TAGS} | results.own_scores

        return {f"eval_{key}": value for key, value in self._figures(tags_of).items()}

    def scores(self) -> dict[str, float]:
        return self._figures(lambda results: results.scores)

    def results(self) -> dict[str, Results]:
        """By set on rank 0, and empty on the others."""
        self._figures(lambda _: {})
        return self._results

    def scored_answers(self) -> list[dict[str, Any]]:
        """Of the first set, on rank 0, after `scores` or `evaluation_tags`."""
        return self._results[self._first].scored_answers() if self._results else []

    def _pass(self, name: str, *, answering: bool) -> Pass:
        if (name, answering) not in self._passes:
            windows = self._sets[name].windows
            self._passes[name, answering] = self._runner.run(windows, self.between_rounds, answering=answering)
        return self._passes[name, answering]

    def _figures(self, figures: Callable[[Results], dict[str, float]]) -> dict[str, float]:
        outputs = {name: self._pass(name, answering=True).outputs for name in self._sets}

        def decode(name: str) -> Results:
            questions = self._sets[name]
            results = self._task.results(questions.examples, questions.windows, outputs[name])
            return replace(results, caveats=questions.caveats, seen=questions.seen)

        def decode_and_score() -> dict[str, float]:
            if not self._results:
                decoded = {name: decode(name) for name in self._sets}
                if self._earlier and not decoded[self._first].fitting.has_enough:
                    decoded = {name: replace(each, calibration=self._earlier) for name, each in decoded.items()}
                self._results = led_by_first(decoded)
            return combined({name: figures(each) for name, each in self._results.items()})

        return self._cluster.on_rank_zero(decode_and_score)
