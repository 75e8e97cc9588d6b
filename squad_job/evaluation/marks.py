"""eval_marks.json: each question's EM and F1, with what was scored. Two of them are all that a comparison needs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.overlap import context_mark
from squad_job.errors import InputError
from squad_job.evaluation.bootstrap import intervals
from squad_job.evaluation.languages import words_of
from squad_job.evaluation.scoring import Marks, Rules, mark
from squad_job.runtime.files import fingerprint, read_json, require_known_version, write_json

FORMAT_VERSION = 1
_FEWEST_CONTEXTS = 10  # for a verdict
_TITLES = {"f1": "F1", "exact": "EM"}


@dataclass(frozen=True)
class Origin:
    """What a set's scores are of."""

    model: str
    data: str
    settings: dict[str, Any]


class QuestionMarks(NamedTuple):
    context: str  # a hash, as is the next
    question: str  # with its true answers
    id: str
    exact: float
    f1: float


@dataclass(frozen=True)
class MarkSheet:
    origin: Origin
    language: str
    questions: list[QuestionMarks]

    @classmethod
    def of(cls, origin: Origin, examples: Sequence[Example], texts: Mapping[str, str], rules: Rules) -> "MarkSheet":
        contexts = {text: context_mark(text) for text in {example.context for example in examples}}
        questions = [
            QuestionMarks(contexts[each.context], _question_mark(each), each.id, *mark(each, texts[each.id], rules))
            for each in examples
        ]
        return cls(origin, rules.language, questions)

    def write(self, path: Path) -> None:
        about = {"format_version": FORMAT_VERSION, "language": self.language} | asdict(self.origin)
        write_json(path, about | {"questions": [each._asdict() for each in self.questions]})

    @classmethod
    def read(cls, path: Path) -> "MarkSheet":
        saved = read_json(path)
        try:
            require_known_version(path, saved["format_version"], FORMAT_VERSION)
            questions = [QuestionMarks(**each) for each in saved["questions"]]
            sheet = cls(Origin(saved["model"], saved["data"], dict(saved["settings"])), saved["language"], questions)
            if not (questions and np.isfinite(sheet.percentages).all()):
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} does not hold each question's marks. Run the evaluate command again.") from None
        return sheet

    @property
    def percentages(self) -> np.ndarray:  # [questions, 2], in an order that ids and files do not change
        return 100 * np.array([(each.exact, each.f1) for each in sorted(self.questions)], float)

    @property
    def contexts(self) -> list[str]:
        return [each.context for each in sorted(self.questions)]

    def intervals(self) -> dict[str, tuple[float, float]]:
        """One context gives none."""
        found = intervals(self.percentages, self.contexts) if len(set(self.contexts)) > 1 else ()
        return dict(zip(Marks._fields, found, strict=False))


def _question_mark(example: Example) -> str:
    truths = sorted({" ".join(words_of(answer.text, "squad")) for answer in example.answers})
    return fingerprint([example.question.split(), truths])[:12]


def compare_marks(a: MarkSheet, b: MarkSheet) -> dict[str, Any]:
    """For `exact` and `f1`, B minus A with its interval, and a `verdict`. The questions must be the same."""
    differences, count = b.percentages - a.percentages, len(set(a.contexts))
    # One context says nothing of how others would go, unless the two agree on every question.
    unknown = [(-100.0, 100.0) if column.any() else (0.0, 0.0) for column in differences.T]
    found = intervals(differences, a.contexts) if count > 1 else unknown
    means = (each.mean(0).tolist() for each in (a.percentages, b.percentages, differences))
    scores = {
        name: dict(zip(("a", "b", "difference", "low", "high"), (*figures, *interval), strict=True))
        for name, interval, *figures in zip(Marks._fields, found, *means, strict=True)
    }
    if not differences.any():
        verdict = "A and B score the same on every question."
    else:
        verdict = " ".join(_sentence(title, scores[name], count) for name, title in _TITLES.items())
    return scores | {"questions": len(differences), "contexts": count, "verdict": verdict}


def _sentence(title: str, score: dict[str, float], contexts: int) -> str:
    difference, low, high = (score[name] for name in ("difference", "low", "high"))
    gap = f"{abs(difference):.2f} {'above' if difference > 0 else 'below'}" if difference else "the same as"
    if contexts < _FEWEST_CONTEXTS:
        judgement = f"but it takes {_FEWEST_CONTEXTS} contexts to tell that from noise, and the data has {contexts}"
    else:
        judgement = "which is more than noise" if low > 0 or high < 0 else "which could be noise"
    return f"B's {title} is {gap} A's (95% interval {low:+.2f} to {high:+.2f}), {judgement}."
