"""Validates and evaluates the model as it trains. At one step, each set gets one forward pass."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from squad_job.config import EVALUATION_TAGS
from squad_job.evaluation.results import Results
from squad_job.training.evaluator import Evaluator, Pass
from squad_job.training.question_sets import QuestionSet
from squad_job.training.workbench import Workbench


class HeldOut:
    """The model's scores on the held-out sets, as it stands now. Every rank calls it, and gets the same answers."""

    def __init__(
        self, bench: Workbench, evaluator: Evaluator, sets: list[QuestionSet], between_rounds: Callable[[], None]
    ) -> None:
        self._bench = bench
        self._evaluator = evaluator
        self._sets = {questions.name: questions for questions in sets}
        self._first = sets[0].name
        self._between_rounds = between_rounds
        self._passes: dict[str, Pass] = {}
        self._results: dict[str, Results] = {}  # on rank 0

    def model_changed(self) -> None:
        self._passes, self._results = {}, {}

    def validation_tags(self) -> dict[str, float]:
        return self._pass(self._first).validation

    def evaluation_tags(self) -> dict[str, float]:
        def tags_of(results: Results) -> dict[str, float]:
            usual = {key.lower(): value for key, value in results.scores.items()}
            return {key: value for key, value in usual.items() if f"eval_{key}" in EVALUATION_TAGS} | results.own_scores

        tags = self._by_set(tags_of)
        return {f"eval_{key}": value for key, value in self._combined(tags).items()}

    def scores(self) -> dict[str, float]:
        return self._combined(self._by_set(lambda results: results.scores))

    def marked_answers(self) -> list[dict[str, Any]]:
        """Of the first set, on rank 0, after `scores` or `evaluation_tags`."""
        return self._results[self._first].marked_answers() if self._results else []

    def write_results(self, folder: Path) -> None:
        """On rank 0, after `scores`."""
        for name, results in self._results.items():
            results.write(folder, f"eval_{name}" if name else "eval")

    def _combined(self, by_set: dict[str, dict[str, float]]) -> dict[str, float]:
        """The first set's figures under their own keys, and each named set's as NAME_key."""
        named = {f"{name}_{key}": value for name, each in by_set.items() if name for key, value in each.items()}
        return by_set[self._first] | named

    def _pass(self, name: str) -> Pass:
        if name not in self._passes:
            self._passes[name] = self._evaluator.run(self._sets[name].windows, self._between_rounds)
        return self._passes[name]

    def _by_set(self, figures: Callable[[Results], dict[str, float]]) -> dict[str, dict[str, float]]:
        passes = {name: self._pass(name) for name in self._sets}

        def score() -> dict[str, dict[str, float]]:
            self._results = self._results or {
                name: self._bench.results(each.examples, each.windows, passes[name])
                for name, each in self._sets.items()
            }
            return {name: figures(results) for name, results in self._results.items()}

        return self._bench.cluster.from_first(score)
