"""One set's predictions, with its scores and the files that hold them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from squad_job.data.examples import Example
from squad_job.evaluation.decoding import Prediction
from squad_job.evaluation.scoring import Marks, best_thresholds, score, threshold_curve
from squad_job.files import write_json


@dataclass(frozen=True)
class Results:
    examples: Sequence[Example]
    predictions: Sequence[Prediction]
    allow_null: bool
    threshold: float

    @cached_property
    def texts(self) -> dict[str, str]:
        return {id_: prediction.answer(self.threshold).text for id_, prediction in self._by_id.items()}

    @cached_property
    def null_odds(self) -> dict[str, float]:
        return {id_: prediction.null_odds for id_, prediction in self._by_id.items()}

    @cached_property
    def version_2(self) -> bool:
        return self.allow_null or any(example.unanswerable for example in self.examples)

    @cached_property
    def curve(self) -> list[tuple[float, Marks]]:
        """From each question's best span, so that it covers thresholds on both sides of the one in use."""
        spans = {id_: prediction.best_span.text for id_, prediction in self._by_id.items()}
        return threshold_curve(self.examples, spans, self.null_odds)

    @cached_property
    def scores(self) -> dict[str, float]:
        scores = score(self.examples, self.texts, version_2=self.version_2)
        return scores | best_thresholds(self.curve) if self.allow_null else scores

    def write_predictions(self, folder: Path, prefix: str) -> None:
        n_best = {id_: [asdict(answer) for answer in prediction.n_best] for id_, prediction in self._by_id.items()}
        write_json(folder / f"{prefix}_predictions.json", self.texts)
        write_json(folder / f"{prefix}_nbest_predictions.json", n_best)
        if self.allow_null:
            write_json(folder / f"{prefix}_null_odds.json", self.null_odds)

    def write(self, folder: Path, prefix: str) -> None:
        self.write_predictions(folder, prefix)
        write_json(folder / f"{prefix}_results.json", self.scores)

    @cached_property
    def _by_id(self) -> dict[str, Prediction]:
        return {example.id: prediction for example, prediction in zip(self.examples, self.predictions, strict=True)}
