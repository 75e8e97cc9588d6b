"""Gives answers their confidence: fits a calibration, stores it as calibration.json, and measures its reliability."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import regex

from squad_job.config.paths import base_name, private_sibling
from squad_job.data.examples import Example
from squad_job.data.overlap import context_hashes, packed, unpacked
from squad_job.errors import InputError
from squad_job.evaluation.predictions import Answer, Prediction, distinct, has_words
from squad_job.evaluation.scoring import Rules, score_answer
from squad_job.runtime.files import fingerprint, read_json, require_known_version, write_json

FORMAT_VERSION = 1
# The file holds a weight for each feature, by name. To change a feature, give it a new name.
FEATURES = ("log_odds", "strength", "null_odds", "null_doubt", "log_length")
FEWEST_QUESTIONS = 30  # needed to fit a calibration or a threshold
FEWEST_ANSWERS = 20  # A threshold is recommended only if this many answers pass it.
_PRECISIONS = (80, 90, 95)  # in percent, for which thresholds are recommended
_MOSTLY_RIGHT = 0.5  # the least F1 of such an answer
_BINS = 10
_FOLDS = 5
_CANDIDATES = 5  # answers per question to fit on
_EPSILON = 1e-4
_MAX_NULL_ODDS = 20
_UNIT = regex.compile(r"[\p{Currency_Symbol}%]")
# The L2 penalty pulls towards these weights, so a fit on few answers stays near the model's own probability, softened.
_PRIOR = {"log_odds": 0.5}
_L2_ON_WEIGHTS, _L2_ON_INTERCEPT = 4.0, 0.25  # for standardised features
_MIN_STD = 0.1

Weights = dict[str, dict[str, float]]  # by the kind of answer, and then by feature or "intercept"
_Fit = TypeVar("_Fit")


class Evidence(NamedTuple):
    kind: str  # "best", "further" (a runner-up), "none" or "one of many" (--multi_span). Each has its own weights.
    features: tuple[float, ...]


def evidence_for(answer: Answer, prediction: Prediction) -> Evidence:
    """Returns the features from which the calibration predicts whether this answer is an exact match.

    They hardly depend on the "no answer" settings, so a caller may change those.
    """
    best = prediction.best_span
    kind = "none" if not answer.text else "best" if answer.pool == best.pool else "further"
    subject = answer if kind == "further" else best
    if subject.start is None:  # A generated answer's probability is already that of its text.
        probability = subject.probability
    elif has_words(subject.text) or _UNIT.search(subject.text):
        probability = prediction.share_of(subject)  # An exact match ignores place, case and punctuation.
    else:  # The dashes or dots of a blank form get high logits, but answer nothing.
        probability = 0
    null_odds = min(max(prediction.null_odds, -_MAX_NULL_ODDS), _MAX_NULL_ODDS)
    doubt = math.log1p(math.exp(null_odds))
    return Evidence(kind, (log_odds(probability), subject.strength, null_odds, doubt, math.log1p(len(subject.text))))


def log_odds(probability: float) -> float:
    probability = min(max(probability, _EPSILON), 1 - _EPSILON)
    return math.log(probability / (1 - probability))


@dataclass(frozen=True)
class Calibration:
    task: str
    weights: Weights
    fitted_on: dict[str, Any] = field(default_factory=dict)  # the model, the data and the number of questions
    held_out: dict[str, Any] = field(default_factory=dict)  # its cross-validated quality, for people to read
    contexts: str = ""  # the hashes of the contexts that it was fitted on
    span_threshold: float | None = None  # under --multi_span
    is_threshold_fitted: bool = True  # False if the user gave the span threshold
    null_threshold: float | None = None  # the best on those contexts, for --null_score_diff_threshold best

    def contexts_among(self, examples: Sequence[Example]) -> set[str]:
        """Returns the hashes of these questions' contexts that it was fitted on.

        An uploaded calibration has no hashes. It counts as fitted on any set of exactly its size.
        """
        if not self.contexts and self.fitted_on.get("questions") == len(examples):
            return context_hashes(examples)
        return context_hashes(examples) & unpacked(self.contexts)

    def confidence(self, evidence: Evidence) -> float | None:
        """Returns the probability of an exact match, or None for a kind of answer that the fit never saw."""
        if (weights := self.weights.get(evidence.kind)) is None:
            return None
        pairs = zip(FEATURES, evidence.features, strict=True)
        return float(_sigmoid(weights["intercept"] + sum(weights.get(name, 0) * value for name, value in pairs)))

    def write(self, path: Path) -> None:
        """Writes the file. It gets uploaded, so the contexts' hashes go to a private sibling."""
        write_json(private_sibling(path), {"weights": fingerprint(self.weights), "contexts": self.contexts})
        write_json(path, {"format_version": FORMAT_VERSION} | asdict(self) | {"contexts": ""})

    @classmethod
    def read(cls, path: Path, task: str) -> "Calibration":
        saved = read_json(path)
        try:
            require_known_version(path, saved["format_version"], FORMAT_VERSION)
            weights = {
                kind: {name: float(own[name]) for name in ("intercept", *own)} for kind, own in saved["weights"].items()
            }
            span, null = saved.get("span_threshold"), saved.get("null_threshold")
            is_finite = all(math.isfinite(value) for own in weights.values() for value in own.values())
            if not (is_finite and (span is None or 0 <= span <= 1)):
                raise ValueError
            found = cls(
                task=saved["task"],
                weights=weights,
                fitted_on=_fitted_on(saved),
                held_out=saved["held_out"],
                contexts=str(saved["contexts"] or _private_contexts(path, weights)),
                span_threshold=span,
                is_threshold_fitted=bool(saved.get("is_threshold_fitted", True)),
                null_threshold=None if null is None else float(null),
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is not a calibration. The evaluate command writes one.") from None
        if found.task != task:
            raise InputError(f"{path} is for the {found.task} task, but this model is for the {task} one. Use its own.")
        return found


def _fitted_on(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns what a saved calibration was fitted on, without any folder.

    Release 1.1.0, which alone saved `contexts` here, wrote whole paths among other words. A folder's name can hold
    any words too, so only what follows the last slash is kept.
    """
    shown = base_name if saved["contexts"] else str
    return {key: shown(each) if isinstance(each, str) else each for key, each in saved["fitted_on"].items()}


def _private_contexts(path: Path, weights: Weights) -> str:
    private = read_json(private_sibling(path)) if private_sibling(path).is_file() else {}
    return private["contexts"] if private.get("weights") == fingerprint(weights) else ""


def fit_weights(cases: Iterable[tuple[Evidence, bool]]) -> Weights:
    """Fits a regression for each kind of answer. A case is an answer's features, and whether it was right."""
    by_kind: dict[str, list[tuple[float, ...]]] = {}
    for evidence, is_right in cases:
        by_kind.setdefault(evidence.kind, []).append((*evidence.features, is_right))
    return {kind: _regression(np.array(rows), {} if kind == "none" else _PRIOR) for kind, rows in by_kind.items()}


def _regression(rows: np.ndarray, prior: dict[str, float]) -> dict[str, float]:
    """Fits a logistic regression to rows of [*features, label], with an L2 penalty around the `prior` weights."""
    from scipy.optimize import root

    features, labels = rows[:, :-1], rows[:, -1]
    mean, std = features.mean(0), np.maximum(features.std(0), _MIN_STD)
    x = np.column_stack([(features - mean) / std, np.ones(len(rows))])
    centre = np.append([prior.get(name, 0) for name in FEATURES] * std, 0)
    l2 = np.append(np.full(len(FEATURES), _L2_ON_WEIGHTS), _L2_ON_INTERCEPT)
    # The loss is convex, so its minimum is where this gradient is zero.
    found = root(lambda w: x.T @ (_sigmoid(x @ w) - labels) + l2 * (w - centre), np.zeros_like(centre)).x
    weights = found[:-1] / std
    return dict(zip(FEATURES, weights.tolist(), strict=True)) | {"intercept": float(found[-1] - weights @ mean)}


def _sigmoid(x: Any) -> Any:
    return 0.5 * (1 + np.tanh(x / 2))


class Point(NamedTuple):
    """Holds the coverage and the precision, in percent, at one --min_confidence."""

    min_confidence: float
    answered: float  # of all the questions
    precision: float  # the right answers, of those given
    answers: int


@dataclass(frozen=True)
class Reliability:
    confidences: np.ndarray  # [questions]
    right: np.ndarray
    has_text: np.ndarray  # The model did not itself say "no answer".
    cross_validated: bool  # Otherwise a calibration from other questions gave the confidences.
    unrated: int = 0  # further questions, whose answers have no confidence
    f1: np.ndarray | None = None

    @property
    def of_mostly_right(self) -> "Reliability":
        """Judges the same confidences with an F1 of a half or more as right. A long answer is seldom exact."""
        return replace(self, right=self.right if self.f1 is None else self.f1 >= _MOSTLY_RIGHT)

    @property
    def expected_error(self) -> float:
        """Returns the expected calibration error: the mean gap between confidence and accuracy, over ten equal bins."""
        bins = np.minimum((self.confidences * _BINS).astype(int), _BINS - 1)
        return float(np.abs(np.bincount(bins, self.confidences - self.right)).sum() / len(bins))

    @cached_property
    def curve(self) -> list[Point]:
        """Lists coverage and precision at each confidence threshold, in steps of 0.001 from the highest down."""
        steps = np.floor(self.confidences[self.has_text] * 1000).astype(int)
        given, right = (np.bincount(steps, each)[::-1] for each in (None, self.right[self.has_text]))
        totals = zip(
            range(len(given) - 1, -1, -1), given, given.cumsum().tolist(), right.cumsum().tolist(), strict=True
        )
        return [
            Point(step / 1000, 100 * answers / (len(self.right) + self.unrated), 100 * hits / answers, answers)
            for step, new, answers, hits in totals
            if new
        ]

    @property
    def thresholds(self) -> dict[int, Point | None]:
        """Finds, for each target precision, the threshold that reaches it and answers the most questions."""
        eligible = [point for point in reversed(self.curve) if point.answers >= FEWEST_ANSWERS]
        return {aim: next((point for point in eligible if point.precision >= aim), None) for aim in _PRECISIONS}

    def summary(self) -> dict[str, Any]:
        exact, mostly = (
            {str(target): point and point._asdict() for target, point in each.thresholds.items()}
            for each in (self, self.of_mostly_right)
        )
        return {
            "expected_calibration_error": self.expected_error,
            "thresholds": exact,
            "mostly_right_thresholds": mostly,
        }


def cross_fit(examples: Sequence[Example], numbers: Sequence[int], fit: Callable[[list[int]], _Fit]) -> dict[int, _Fit]:
    """Splits the questions with these indices into folds, and maps each to what `fit` gives on the other folds.

    A context's questions share a fold, unless there is only one context.
    """
    contexts = {text: place for place, text in enumerate(sorted({examples[n].context for n in numbers}))}
    groups = [contexts[examples[n].context] for n in numbers] if len(contexts) > 1 else range(len(numbers))
    folds = {n: group % _FOLDS for n, group in zip(numbers, groups, strict=True)}
    fits = {fold: fit([n for n in numbers if folds[n] != fold]) for fold in set(folds.values())}
    return {n: fits[fold] for n, fold in folds.items()}


@dataclass(frozen=True)
class Fitting:
    """Fits and evaluates calibrations, on the answers to questions that the model was not trained on."""

    task: str
    examples: Sequence[Example]
    predictions: Sequence[Prediction]
    rules: Rules
    threshold: float

    @property
    def has_enough(self) -> bool:
        return len(self.examples) >= FEWEST_QUESTIONS

    def calibration(self, model: str, data: str) -> Calibration | None:
        """Fits a calibration, or returns None if there are too few questions."""
        if not self.has_enough:
            return None
        weights = self._fit(range(len(self.examples))).weights
        fitted_on = {"model": model, "data": data, "questions": len(self.examples)}
        held_out = self._cross_validated.summary() if self._cross_validated else {}
        return Calibration(self.task, weights, fitted_on, held_out, packed(context_hashes(self.examples)))

    def reliability(self, given: Calibration | None) -> Reliability | None:
        """Evaluates a calibration on these questions, or cross-validates if it was fitted on any of them."""
        if given and not given.contexts_among(self.examples):
            return self._evaluate([given] * len(self.examples), cross_validated=False)
        return self._cross_validated if self.has_enough else None

    @cached_property
    def _cross_validated(self) -> Reliability | None:
        calibrations = cross_fit(self.examples, range(len(self.examples)), self._fit)
        return self._evaluate(list(calibrations.values()), cross_validated=True)

    def _fit(self, numbers: Sequence[int]) -> Calibration:
        return Calibration(self.task, fit_weights(case for number in numbers for case in self._cases[number]))

    def _evaluate(self, calibrations: list[Calibration], *, cross_validated: bool) -> Reliability | None:
        """Pairs each given answer's confidence, from its own question's calibration, with whether it is right."""
        rows = []
        for example, prediction, calibration in zip(self.examples, self.predictions, calibrations, strict=True):
            for answer in self._given(prediction):
                evidence, is_right = self._case(example, prediction, answer)
                f1 = score_answer(example, answer.text, self.rules).f1
                rows.append((calibration.confidence(evidence), is_right, bool(answer.text), max(f1, is_right)))
        if not (rated := [row for row in rows if row[0] is not None]):
            return None
        confidences, right, has_text, f1s = map(np.array, zip(*rated, strict=True))
        return Reliability(confidences, right, has_text, cross_validated, len(rows) - len(rated), f1s)

    @cached_property
    def _cases(self) -> list[list[tuple[Evidence, bool]]]:  # by question: each candidate's features, and if it is right
        pairs = zip(self.examples, self.predictions, strict=True)
        return [[self._case(example, each, answer) for answer in self._candidates(each)] for example, each in pairs]

    def _given(self, prediction: Prediction) -> list[Answer]:
        return [prediction.answer(self.threshold)]

    def _candidates(self, prediction: Prediction) -> list[Answer]:
        """Returns the answers to fit on: those that --top_k would list, and "no answer"."""
        spans = distinct((answer for answer in prediction.n_best if answer.text), _CANDIDATES)
        return [*spans, *(answer for answer in prediction.n_best if not answer.text)]

    def _case(self, example: Example, prediction: Prediction, answer: Answer) -> tuple[Evidence, bool]:
        return evidence_for(answer, prediction), bool(score_answer(example, answer.text, self.rules).exact)
