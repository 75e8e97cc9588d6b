"""eval_marks.json: each question's EM and F1, and what was scored. Comparing two runs needs only these files."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.examples import Example
from squad_job.data.overlap import context_hash
from squad_job.errors import InputError
from squad_job.evaluation.languages import normalised
from squad_job.evaluation.scoring import Score, SpanCounts
from squad_job.runtime.files import fingerprint, read_json, require_known_version, write_json

FORMAT_VERSION = 1
FEWEST_CONTEXTS = 10  # for a verdict
_DRAWS_AT_ONCE = 2_000_000  # bounds the bootstrap's memory
_TITLES = {"exact": "EM", "f1": "F1", "span_exact_f1": "exact span F1", "span_overlap_f1": "overlap span F1"}


@dataclass(frozen=True)
class Origin:
    """The model, the data and the settings that gave a set's scores."""

    model: str
    data: str
    settings: dict[str, Any]


class ScoredQuestion(NamedTuple):
    context: str  # a hash
    question: str  # a hash of the question and its true answers
    id: str
    exact: float
    f1: float
    spans: Sequence[float]  # its `SpanCounts`, by which any model can be compared with a multi-span one
    seen: bool | None = None  # whether the model was trained on it. Up to 1.1.0, that was not saved.
    model_labelled: bool = False


@dataclass(frozen=True)
class ScoreSheet:
    origin: Origin
    language: str
    questions: list[ScoredQuestion]
    multi_span: bool = False

    @classmethod
    def of(
        cls,
        origin: Origin,
        examples: Sequence[Example],
        answer_scores: Sequence[Score],
        counts: Sequence[SpanCounts],
        language: str,
        multi_span: bool = False,
        seen: Set[str] = frozenset(),
    ) -> "ScoreSheet":
        contexts = {text: context_hash(text) for text in {example.context for example in examples}}
        questions = [
            ScoredQuestion(
                *(contexts[each.context], _question_hash(each), each.id),
                *own,
                list(spans),
                seen=each.id in seen,
                model_labelled=each.is_model_labelled,
            )
            for each, own, spans in zip(examples, answer_scores, counts, strict=True)
        ]
        return cls(origin, language, questions, multi_span)

    def write(self, path: Path) -> None:
        about = {"format_version": FORMAT_VERSION, "language": self.language, "multi_span": self.multi_span}
        write_json(path, about | asdict(self.origin) | {"questions": [each._asdict() for each in self.questions]})

    @classmethod
    def read(cls, path: Path) -> "ScoreSheet":
        saved = read_json(path)
        try:
            require_known_version(path, saved["format_version"], FORMAT_VERSION)
            questions = [ScoredQuestion(**each) for each in saved["questions"]]
            origin = Origin(saved["model"], saved["data"], dict(saved["settings"]))
            sheet = cls(origin, saved["language"], questions, bool(saved["multi_span"]))
            if not (questions and all(np.isfinite(sheet.columns(as_sets=each)).all() for each in (False, True))):
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} does not hold each question's scores. Run the evaluate command again.") from None
        return sheet

    def only(self, ids: Set[str]) -> "ScoreSheet":
        return replace(self, questions=[each for each in self.questions if each.id in ids])

    def without(self, keys: Set[tuple[str, str]]) -> "ScoreSheet":
        """Leaves out the questions with these hashes of context and question."""
        return replace(self, questions=[each for each in self.questions if (each.context, each.question) not in keys])

    @property
    def in_order(self) -> list[ScoredQuestion]:
        """The questions sorted by their hashes, so that two sheets of the same questions line up."""
        return sorted(self.questions, key=lambda each: each[:-2])

    def columns(self, *, as_sets: bool) -> np.ndarray:
        """Returns [questions, columns]: EM, F1 and, if `as_sets`, the span counts, for the questions `in_order`."""
        questions = self.in_order
        if not as_sets:
            return np.array([(each.exact, each.f1) for each in questions], float)
        return np.array([(*SpanCounts(*each.spans).score, *each.spans) for each in questions], float)

    @property
    def contexts(self) -> list[str]:
        """Lists the context hash of each row of `columns`."""
        return sorted(each.context for each in self.questions)

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Returns each score's 95% interval, or nothing if there is only one context."""
        if (count := len(set(self.contexts))) < 2:
            return {}
        found = bootstrap(self.columns(as_sets=self.multi_span), self.contexts, figures=_figures)
        # Resampling sees no doubt where every context scores the same. The exact binomial bound then gives the largest
        # share of contexts that could score otherwise, and those could score 0 or 100.
        unlike = 1 - 0.025 ** (1 / count)
        return {
            name: (low - unlike * low, high + unlike * (100 - high)) if math.isclose(low, high) else (low, high)
            for name, (low, high) in zip(_TITLES, found, strict=False)
        }


def bootstrap(
    values: np.ndarray,
    contexts: Sequence[str],
    resamples: int = 10_000,
    figures: Callable[[np.ndarray], np.ndarray] = lambda means: means,
) -> list[tuple[float, float]]:
    """Returns a 95% interval for each of `figures(column means of values [questions, columns])`.

    A context's questions are correlated, so whole contexts are resampled. There must be two or more.
    """
    from scipy.special import ndtr, stdtrit

    _, groups = np.unique(contexts, return_inverse=True)
    sums = [np.bincount(groups, column) for column in values.T]
    sizes, random = np.bincount(groups), np.random.RandomState(0)
    count, means = len(sizes), []
    at_once = max(_DRAWS_AT_ONCE // count, 1)
    for done in range(0, resamples, at_once):
        drawn = random.randint(count, size=(min(at_once, resamples - done), count))
        means.append(np.array([each[drawn].sum(1) for each in sums]) / sizes[drawn].sum(1))
    # Student's t makes each tail smaller than 2.5%, or the interval would be too narrow with few contexts.
    tail = ndtr(stdtrit(count - 1, 0.025) * math.sqrt(count / (count - 1)))
    return [(low, high) for low, high in np.quantile(figures(np.concatenate(means, 1)), [tail, 1 - tail], 1).T.tolist()]


def _figures(means: np.ndarray) -> np.ndarray:
    """Turns the means of a sheet's columns into scores in percent, in the order of `_TITLES`."""
    shares = SpanCounts(*means[2:]).shares() if len(means) > 2 else {}
    return 100 * np.array([*means[:2], *(shares[name] for name in _TITLES if name in shares)])


def _question_hash(example: Example) -> str:
    truths = sorted({normalised(answer.text, "squad") for answer in example.answers})
    return fingerprint([example.question.split(), truths])[:12]


def compare_sheets(a: ScoreSheet, b: ScoreSheet) -> dict[str, Any]:
    """Returns B minus A for each score, with its interval, and a `verdict`. The questions must be the same.

    If either model was trained on some of them, the verdict says so, and rests on the others, which `unseen` compares.
    """
    seen = {(each.context, each.question) for each in (*a.questions, *b.questions) if each.seen}
    rest = [sheet.without(seen) for sheet in (a, b)]
    whole = _compare(a, b) | {"all_seen": not rest[0].questions}
    if not seen:
        return whole
    counts = [sum(bool(each.seen) for each in sheet.questions) for sheet in (a, b)]
    who = " and ".join(f"{side} was trained on {count}" for side, count in zip("AB", counts, strict=True) if count)
    cause = f"{who} of the {whole['questions']} scored questions"
    if whole["all_seen"]:
        verdict = f"{cause}, so these scores cannot tell which is better. Score both on other documents."
        return whole | {"verdict": verdict}
    unseen = _compare(*rest)
    return whole | {"unseen": unseen, "verdict": f"{cause}. On the other {unseen['questions']}: {unseen['verdict']}"}


def headline_of(comparison: dict[str, Any]) -> tuple[str, dict[str, float]]:
    """Returns the title and the figures of the score that decides: F1, or for sets of answers their overlap F1."""
    name = "span_overlap_f1" if "span_overlap_f1" in comparison else "f1"
    return _TITLES[name], comparison[name]


def can_tell(comparison: dict[str, Any]) -> bool:
    """Tells whether there are enough contexts that neither model was trained on, to tell a difference from noise."""
    return not comparison["all_seen"] and comparison.get("unseen", comparison)["contexts"] >= FEWEST_CONTEXTS


def direction_of(comparison: dict[str, Any]) -> int:
    """Returns 1 if B beats A by more than noise, on questions that neither was trained on, -1 if A beats B, or 0."""
    if not can_tell(comparison):
        return 0
    _, score = headline_of(comparison.get("unseen", comparison))
    return (score["low"] > 0) - (score["high"] < 0)


def changed_questions(a: ScoreSheet, b: ScoreSheet) -> dict[str, list[str]]:
    """Lists B's ids of the questions whose F1 is `worse` and `better` than A's, the largest change first."""
    of_a, of_b = (sheet.columns(as_sets=a.multi_span or b.multi_span)[:, 1] for sheet in (a, b))
    changes = sorted(zip((of_b - of_a).round(9).tolist(), (each.id for each in b.in_order), strict=True))
    return {"worse": [id for by, id in changes if by < 0], "better": [id for by, id in reversed(changes) if by > 0]}


def _compare(a: ScoreSheet, b: ScoreSheet) -> dict[str, Any]:
    """Compares on all the questions. If either sheet is multi-span, both are scored as sets of spans."""
    sides = [sheet.columns(as_sets=a.multi_span or b.multi_span) for sheet in (a, b)]
    both, count, agree = np.hstack(sides), len(set(a.contexts)), np.array_equal(sides[0], sides[1])

    def differences(means: np.ndarray) -> np.ndarray:
        of_a, of_b = map(_figures, np.split(means, 2))
        return of_b - of_a

    # One context says nothing of how others would go, unless the two agree on every question.
    unknown = [(0.0, 0.0) if agree else (-100.0, 100.0)] * len(_TITLES)
    found = bootstrap(both, a.contexts, figures=differences) if count > 1 else unknown
    figures = [_figures(each.mean(0)).tolist() for each in sides]
    scores = {
        name: {"a": of_a, "b": of_b, "difference": of_b - of_a, "low": low, "high": high}
        for name, (low, high), of_a, of_b in zip(_TITLES, found, *figures, strict=False)
    }
    sentences = (_verdict_on(_TITLES[name], scores[name], count) for name in [*reversed(scores)][:2])
    verdict = "A and B score the same on every question." if agree else " ".join(sentences)
    by_model = max(sum(each.model_labelled for each in sheet.questions) for sheet in (a, b))
    counts = {"questions": len(both), "contexts": count} | ({"model_labelled": by_model} if by_model else {})
    return scores | counts | {"verdict": verdict + on_model_labels(counts)}


def on_model_labels(comparison: dict[str, Any]) -> str:
    """Returns a sentence to append to a verdict, if a model gave some of the labels that it rests on."""
    count = comparison.get("model_labelled")
    return f" {count} of these questions are model-labelled, and show only agreement with a model." if count else ""


def _verdict_on(title: str, score: dict[str, float], contexts: int) -> str:
    difference, low, high = (score[name] for name in ("difference", "low", "high"))
    gap = f"{abs(difference):.2f} {'above' if difference > 0 else 'below'}" if difference else "the same as"
    if contexts < FEWEST_CONTEXTS:
        judgement = f"but it takes {FEWEST_CONTEXTS} contexts to tell that from noise, and the data has {contexts}"
    else:
        judgement = "which is more than noise" if low > 0 or high < 0 else "which could be noise"
    return f"B's {title} is {gap} A's (95% interval {low:+.2f} to {high:+.2f}), {judgement}."
