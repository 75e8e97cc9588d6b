"""One set's predictions, with its scores and the files that hold them."""

import json
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from squad_job.data.examples import Example
from squad_job.errors import InputError, JobError
from squad_job.evaluation.decoding import Answer, Prediction
from squad_job.evaluation.report import Marked, render_report
from squad_job.evaluation.scoring import Marks, Rules, best_thresholds, mark, score, threshold_curve
from squad_job.files import write_json, write_text


@dataclass(frozen=True)
class Results:
    examples: Sequence[Example]
    predictions: Sequence[Prediction]
    allow_null: bool
    threshold: float
    language: str = "squad"
    compute_metrics: Callable[[Sequence[Example], list[dict[str, Any]]], dict[str, float]] | None = None

    @cached_property
    def answers(self) -> list[Answer]:
        return [prediction.answer(self.threshold) for prediction in self.predictions]

    @cached_property
    def texts(self) -> dict[str, str]:
        return {example.id: answer.text for example, answer in zip(self.examples, self.answers, strict=True)}

    @cached_property
    def null_odds(self) -> dict[str, float]:
        return {id_: prediction.null_odds for id_, prediction in self._by_id.items()}

    @cached_property
    def rules(self) -> Rules:
        return Rules(self.allow_null or any(example.unanswerable for example in self.examples), self.language)

    @cached_property
    def curve(self) -> list[tuple[float, Marks]]:
        """From each question's best span, so that it covers thresholds on both sides of the one in use."""
        spans = {id_: prediction.best_span.text for id_, prediction in self._by_id.items()}
        return threshold_curve(self.examples, spans, self.null_odds, self.rules)

    @cached_property
    def scores(self) -> dict[str, float]:
        scores = score(self.examples, self.texts, self.rules)
        return scores | (best_thresholds(self.curve) if self.allow_null else {}) | self.own_scores

    @cached_property
    def own_scores(self) -> dict[str, float]:
        """From a caller's `compute_metrics`."""
        try:
            found = self.compute_metrics(self.examples, self.summaries()) if self.compute_metrics else {}
        except Exception as error:  # As a JobError, it reaches the other ranks.
            raise JobError(f"compute_metrics failed:\n{traceback.format_exc()}") from error
        try:
            return {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError):
            raise InputError(f"compute_metrics returned {found!r:.80}. Return a dict from names to numbers.") from None

    def summaries(self) -> list[dict[str, Any]]:
        return [
            {"id": example.id} | answer.summary() for example, answer in zip(self.examples, self.answers, strict=True)
        ]

    def marked_answers(self) -> list[dict[str, Any]]:
        return [
            {
                "id": example.id,
                "question": example.question,
                "answer": self.texts[example.id],
                "truths": list(dict.fromkeys(truth.text for truth in example.answers)),
                "f1": mark(example, self.texts[example.id], self.rules).f1,
            }
            for example in self.examples
        ]

    def write_predictions(self, folder: Path, prefix: str) -> None:
        n_best = {id_: [asdict(answer) for answer in prediction.n_best] for id_, prediction in self._by_id.items()}
        write_json(folder / f"{prefix}_predictions.json", self.texts)
        write_json(folder / f"{prefix}_nbest_predictions.json", n_best)
        if self.allow_null:
            write_json(folder / f"{prefix}_null_odds.json", self.null_odds)

    def write(self, folder: Path, prefix: str) -> None:
        self.write_predictions(folder, prefix)
        write_json(folder / f"{prefix}_results.json", self.scores)
        pairs = zip(self.examples, self.answers, strict=True)
        marked = [Marked.of(example, answer, self.rules) for example, answer in pairs]
        page = render_report(marked, self.scores, self.curve if self.allow_null else [], self.threshold)
        write_text(folder / f"{prefix}_report.html", page)

    def write_answers(self, path: Path) -> None:
        pairs = zip(self.examples, self.answers, strict=True)
        rows = ({"id": example.id, "question": example.question} | answer.summary() for example, answer in pairs)
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    @cached_property
    def _by_id(self) -> dict[str, Prediction]:
        return {example.id: prediction for example, prediction in zip(self.examples, self.predictions, strict=True)}
