"""Chooses and scores the answers of a model that gives all of a question's answers."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from squad_job.data.examples import Example, Span, with_answers_together
from squad_job.data.overlap import context_hashes
from squad_job.errors import InputError, clipped
from squad_job.evaluation.confidence import FEWEST_QUESTIONS, Calibration, Evidence, Fitting, Reliability, log_odds
from squad_job.evaluation.languages import normalised
from squad_job.evaluation.predictions import Answer, Prediction, shared_characters
from squad_job.evaluation.report import Line, ScoredAnswer
from squad_job.evaluation.results import Results
from squad_job.evaluation.review import agreement
from squad_job.evaluation.score_files import check_predictions, read_by_id
from squad_job.evaluation.scoring import Rules, Score, SpanCounts, harmonic_mean, summarise, without_marker

UNFITTED_THRESHOLD = 0.5
_FURTHER_CANDIDATES = 5  # spans below the threshold that the calibration is also fitted on
_THRESHOLDS = np.array([*np.arange(0.99, 0, -0.01), 0.001, 0])
_PLAIN = str.maketrans({"/": " "} | dict.fromkeys(".,;:"))
_MIN_JACCARD = 0.5


def _span_scores(counts: Sequence[SpanCounts]) -> dict[str, float]:
    """Returns the micro-averaged exact and overlap precision, recall and F1, in percent."""
    return {name: 100 * float(share) for name, share in SpanCounts(*np.sum(counts, 0)).shares().items()}


def _ranking_scores(examples: Sequence[Example], candidates: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns AUPR and precision at 80% and 90% recall, in percent. `candidates` maps each text to its probability."""
    found, spurious = [], []  # the probability with which each true span is found, and that of each false one
    for example, own in zip(examples, candidates, strict=True):
        texts = [text for text in own if without_marker(text, example)]
        matches, probabilities = _matches(example, texts), np.array([own[text] for text in texts], float)
        found += np.where(matches, probabilities, 0).max(1, initial=0).tolist()
        spurious += probabilities[~matches.any(0)].tolist()
    hits, misses = (len(each) - np.searchsorted(sorted(each), _THRESHOLDS, "right") for each in (found, spurious))
    recalls = np.append(0, hits / max(len(found), 1))
    precisions = np.append(1, hits / np.maximum(hits + misses, 1))
    precisions = np.maximum.accumulate(precisions[::-1])[::-1]  # the best at that recall or above
    scores = {"aupr": np.diff(recalls) @ (precisions[1:] + precisions[:-1]) / 2}
    for target in (80, 90):  # The official scorer leaves the lowest threshold out of these.
        scores[f"precision_at_{target}_recall"] = precisions[:-1][recalls[:-1] >= target / 100].max(initial=0)
    return {name: 100 * float(value) for name, value in scores.items()}


def _matches(example: Example, texts: list[str]) -> np.ndarray:  # [true spans, texts], by CUAD's rule
    truths = [answer.text for answer in example.answers]
    words = {text: set(text.translate(_PLAIN).lower().split(" ")) for text in (*truths, *texts) if truths}
    may_be_longer = "Parties" in example.id  # CUAD's question about a contract's parties

    def is_match(truth: str, text: str) -> bool:
        shared = len(words[truth] & words[text]) / len(words[truth] | words[text])
        return shared >= _MIN_JACCARD or (may_be_longer and truth in text)

    matches = [is_match(truth, text) for truth in truths for text in texts]
    return np.array(matches, bool).reshape(len(truths), len(texts))


def score_span_sets(
    examples: Sequence[Example],
    predictions_file: Path,
    threshold: float | None,
    language: str,
    markers: Collection[str],
) -> dict[str, float]:
    """Scores a file of predictions. Each is a text, a list of texts, or a list of {text, probability}."""
    examples, given = with_answers_together(examples), read_by_id(predictions_file, str | list, "a list of answers")
    check_predictions(examples, given, predictions_file, language)
    by_id = {each.id: _candidates(given.get(each.id, []), predictions_file, each.id) for each in examples}
    candidates = [{t: p for t, p in own.items() if t.strip() not in ("", *markers)} for own in by_id.values()]
    is_unscored = {probability is None for own in candidates for probability in own.values()}
    if True in is_unscored and (False in is_unscored or threshold is not None):
        raise InputError(
            f"{predictions_file} has answers with no probability. Give one to every answer, or else to none and drop "
            "any --span_threshold."
        )
    counts = []
    for example, own in zip(examples, candidates, strict=True):
        found = SpanCounts.of(example, (text for text in own if not threshold or own[text] >= threshold), language)
        counts.append(found if example.id in given else SpanCounts(found.given, found.true, 0, 0, 0))
    scores = summarise(examples, [each.score for each in counts], Rules.of(examples, False, language))
    return scores | _span_scores(counts) | ({} if True in is_unscored else _ranking_scores(examples, candidates))


def _candidates(given: str | list[Any], path: Path, question_id: str) -> dict[str, Any]:
    """Maps each text to its probability, or None. If a text repeats, the later wins, as in CUAD's scorer."""
    candidates = {}
    for item in [given] if isinstance(given, str) else given:
        text, probability = (item.get("text"), item.get("probability")) if isinstance(item, dict) else (item, None)
        is_valid = probability is None or (type(probability) in (int, float) and 0 <= probability <= 1)
        if not (isinstance(text, str) and is_valid):
            raise InputError(
                f"In {path}, {clipped(question_id)!r} has the answer {item!r:.60}. Give a text, or an object with a "
                "text and a probability from 0 to 1."
            )
        candidates[text] = probability
    return candidates


def _spans_given(prediction: Prediction, threshold: float, *, allow_null: bool) -> list[Answer]:
    """Returns the spans that reach the threshold. If none does and an answer is required, it returns the best."""
    likely = [answer for answer in prediction.n_best if answer.probability >= threshold]
    return likely if likely or allow_null else prediction.n_best[:1]


def fit_threshold(
    examples: Sequence[Example], predictions: Sequence[Prediction], language: str, *, allow_null: bool
) -> float:
    """Returns the span threshold that gives the best overlap F1.

    Unlike the official score, this gives nothing for a rightly empty set. In a long document most sets are empty, and
    never answering would win.
    """
    gains, true_spans = [], 0
    for example, prediction in zip(examples, predictions, strict=True):
        truths = {each: normalised(each.text, language) for each in example.answers}
        true_spans += len(set(truths.values()))
        for place, (probability, *gain) in enumerate(_gains(prediction.n_best, truths, example, language)):
            gains.append((probability if place or allow_null else math.inf, *gain))
    if not (true_spans and gains):
        return UNFITTED_THRESHOLD
    probabilities, of_given, of_true = np.array(sorted(gains, reverse=True)).T
    scores = harmonic_mean(of_given.cumsum() / np.arange(1, len(gains) + 1), of_true.cumsum() / true_spans)
    below = np.append(probabilities[1:], 0)
    best = np.where(probabilities > below, scores, -1).argmax()  # No threshold separates equal probabilities.
    return float(min(probabilities[best], 1) + below[best]) / 2 if scores[best] else UNFITTED_THRESHOLD


def _gains(
    answers: Sequence[Answer], truths: dict[Span, str], example: Example, language: str
) -> Iterator[tuple[float, float, float]]:
    """Yields each answer's probability, its overlap precision, and the recall that it adds to the earlier answers'."""
    covered = dict.fromkeys(truths.values(), 0.0)
    for answer in answers:
        text, right, added = normalised(answer.text, language) if truths else "", 0.0, 0.0
        for truth, true_text in truths.items():
            shared = shared_characters(answer, truth) if answer.lies_in(example.context) else 0
            of_answer, of_truth = (1, 1) if text == true_text else (shared / len(answer.text), shared / len(truth.text))
            right, added = max(right, of_answer), added + max(of_truth - covered[true_text], 0)
            covered[true_text] = max(covered[true_text], of_truth)
        yield answer.probability, right, added


def _evidence_for_one_of_many(answer: Answer) -> Evidence:
    """Returns the features of a --multi_span answer, whose probability is independent of the other answers."""
    return Evidence("one of many", (log_odds(answer.probability), 0, 0, 0, math.log1p(len(answer.text))))


@dataclass(frozen=True)
class SpanSetFitting(Fitting):
    """Fits a --multi_span calibration, for which a span is right if it exactly matches a true one."""

    allow_null: bool
    is_threshold_fitted: bool

    def calibration(self, model: str, data: str) -> Calibration:
        """Fits a calibration. With too few questions, it has no weights and only saves the threshold."""
        found = super().calibration(model, data) or Calibration(self.task, {})
        return replace(found, span_threshold=self.threshold, is_threshold_fitted=self.is_threshold_fitted)

    def _given(self, prediction: Prediction) -> list[Answer]:
        return _spans_given(prediction, self.threshold, allow_null=self.allow_null)

    def _candidates(self, prediction: Prediction) -> list[Answer]:
        return prediction.n_best[: len(self._given(prediction)) + _FURTHER_CANDIDATES]

    def _case(self, example: Example, prediction: Prediction, answer: Answer) -> tuple[Evidence, bool]:
        text, language = normalised(answer.text, self.rules.language), self.rules.language
        return _evidence_for_one_of_many(answer), any(text == normalised(t.text, language) for t in example.answers)


class ScoredAnswerSet(ScoredAnswer):
    """Shows a --multi_span question in the report, with its spans as found, missed or spurious."""

    @property
    def outcome(self) -> str:
        mistakes = (label.lower() for _, label, _ in self.lines if label != "Found")
        return "right" if self.score.exact else " and ".join(mistakes) + " spans"

    @property
    def lines(self) -> list[Line]:
        given = {answer.text: answer.confidence for answer in self.answers if answer.text}
        truths = [truth.text for truth in self.example.answers]
        plain = {text: normalised(text, self.language) for text in (*given, *truths)}
        shared = {plain[text] for text in given} & {plain[text] for text in truths}
        lines: list[Line] = [
            ("predicted true", "Found", {text: given[text] for text in given if plain[text] in shared}),
            ("true", "Missed", {text: None for text in truths if plain[text] not in shared}),
            ("predicted", "Spurious", {text: given[text] for text in given if plain[text] not in shared}),
        ]
        return [line for line in lines if line[2]] or [("predicted true", "Found", {"": None})]

    @property
    def truths_shown(self) -> Sequence[Span]:
        return self.example.answers


@dataclass(frozen=True, kw_only=True)
class SpanSetResults(Results):
    task: str = "multi-span"
    candidate_fields = ("text", "start", "end", "probability")
    gives_every_answer = True
    scored_as = ScoredAnswerSet

    asked_threshold: float | None = None

    @cached_property
    def threshold_in_use(self) -> float:
        """Returns the user's threshold, or else the model's saved one, or else one that is fitted on the first set."""
        if self.asked_threshold is None and self.calibration and self.calibration.span_threshold is not None:
            return self.calibration.span_threshold
        return (self.first_set or self).fitting.threshold

    def _threshold_fit_contexts(self) -> set[str]:
        if self.asked_threshold is None and self.calibration and self.calibration.span_threshold is not None:
            return self.calibration.contexts_among(self.examples) if self.calibration.is_threshold_fitted else set()
        fitting = (self.first_set or self).fitting
        assert isinstance(fitting, SpanSetFitting)
        return context_hashes(fitting.examples) if fitting.is_threshold_fitted else set()

    def _fit_threshold(self, numbers: Sequence[int]) -> float:
        return fit_threshold(*self._to_fit_on(numbers), self.language, allow_null=self.allow_null)

    @cached_property
    def fitting(self) -> SpanSetFitting:
        numbers = self._fittable
        is_fitted = self.asked_threshold is None and len(numbers) >= FEWEST_QUESTIONS
        threshold = self._fit_threshold(numbers) if is_fitted else self.asked_threshold
        threshold = UNFITTED_THRESHOLD if threshold is None else threshold
        return SpanSetFitting(self.task, *self._to_fit_on(numbers), self.rules, threshold, self.allow_null, is_fitted)

    def reliability(self, fitted: Calibration | None = None) -> Reliability | None:
        """Evaluates the calibration at its own span threshold, and not at this set's best one."""
        threshold = fitted.span_threshold if fitted and fitted.span_threshold is not None else self.threshold_in_use
        fitting = self.fitting if threshold == self.fitting.threshold else replace(self.fitting, threshold=threshold)
        return fitting.reliability(fitted or self.calibration)

    def _top_at(self, threshold: float, prediction: Prediction, count: int | None) -> list[Answer]:
        """Lists all the spans that reach the threshold, which may be none."""
        spans = _spans_given(prediction, threshold, allow_null=self.allow_null)
        return list(filter(self._is_sure_enough, self._with_confidence(spans, prediction)))[:count]

    def _pooled(self, located: Sequence[Prediction]) -> Prediction:
        """Merges the passages' spans by probability, which needs no softmax. A document gives each text once."""
        spans: dict[tuple[str | None, str], Answer] = {}
        for answer in sorted((one for each in located for one in each.n_best), key=lambda one: -one.probability):
            spans.setdefault((answer.document, answer.text), answer)
        return Prediction(list(spans.values()), 0.0)

    @cached_property
    def texts(self) -> dict[str, Any]:
        pairs = zip(self.examples, self.given, strict=True)
        return {example.id: [answer.text for answer in own] for example, own in pairs}

    @cached_property
    def answer_scores(self) -> list[Score]:
        return [counts.score for counts in self.span_counts]

    def _evidence(self, answer: Answer, prediction: Prediction) -> Evidence:
        return _evidence_for_one_of_many(answer)

    def _doubt(self, example: Example, prediction: Prediction) -> float:
        """Returns the probability of the likeliest span that the label lacks, or the doubt of a span that it has."""
        spans, rules = prediction.n_best, self.rules
        lacking = [each.probability * (1 - agreement(each, example, rules)) for each in spans]
        alone = [replace(example, answers=(truth,)) for truth in example.answers]
        unsupported = [
            1 - max((each.probability * agreement(each, one, rules) for each in spans), default=0) for one in alone
        ]
        return max([*lacking, *unsupported], default=0.0)

    def _task_scores(self) -> dict[str, float]:
        candidates = [{answer.text: answer.probability for answer in each.n_best} for each in self.predictions]
        ranking = _ranking_scores(self.examples, candidates)
        return _span_scores(self.span_counts) | ranking | {"span_threshold": self.threshold_in_use}

    def _scores_of_part(self, numbers: Sequence[int]) -> dict[str, float]:
        spans = _span_scores([self.span_counts[number] for number in numbers])
        return super()._scores_of_part(numbers) | {name: spans[name] for name in ("span_exact_f1", "span_overlap_f1")}
