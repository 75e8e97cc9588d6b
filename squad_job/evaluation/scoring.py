"""Scores single answers by the rules of SQuAD's official scorers, and sets of them by those of MultiSpanQA's."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np

from squad_job.data.examples import BY_MODEL, LABELLED_BY, Example
from squad_job.data.overlap import normalized
from squad_job.data.reading.markers import is_marker
from squad_job.evaluation.languages import normalised, units_of, words_of


class Rules(NamedTuple):
    version_2: bool
    language: str = "squad"

    @classmethod
    def of(cls, examples: Sequence[Example], allow_null: bool, language: str) -> "Rules":
        return cls(allow_null or any(example.unanswerable for example in examples), language)


class Score(NamedTuple):
    exact: float
    f1: float


def score_answer(example: Example, prediction: str | None, rules: Rules) -> Score:
    """Scores one answer, and a missing one as 0. SQuAD v1.1 and v2.0 differ only if an answer normalises to nothing."""
    if prediction is None:
        return Score(0.0, 0.0)
    predicted = words_of(without_marker(prediction, example), rules.language)
    truths = [words_of(answer.text, rules.language) for answer in example.answers]
    if rules.version_2 or not truths:
        truths = [truth for truth in truths if truth] or [[]]
        if not predicted and truths == [[]]:
            return Score(1.0, 1.0)
    units = units_of(predicted, rules.language)
    return Score(float(predicted in truths), max(_f1(units, units_of(truth, rules.language)) for truth in truths))


def without_marker(prediction: str, example: Example) -> str:
    """Returns "" if the prediction is the "no answer" marker that QuAC or SubjQA put at the end of each context."""
    return "" if is_marker(prediction, example.context) and prediction in example.context else prediction


def _f1(predicted: Sequence[str], truth: Sequence[str]) -> float:
    shared = (Counter(predicted) & Counter(truth)).total()
    return 2 * shared / (len(predicted) + len(truth)) if shared else 0.0


def score(examples: Sequence[Example], predictions: Mapping[str, str], rules: Rules) -> dict[str, float]:
    return summarise(
        examples, [score_answer(example, predictions.get(example.id), rules) for example in examples], rules
    )


def summarise(examples: Sequence[Example], answer_scores: Sequence[Score], rules: Rules) -> dict[str, float]:
    """Averages the scores into `exact`, `f1` and `total`. SQuAD v2.0's rules add the HasAns_ and NoAns_ parts."""
    parts = {"": answer_scores}
    if rules.version_2:
        parts["HasAns_"] = [each for example, each in zip(examples, answer_scores, strict=True) if example.answers]
        parts["NoAns_"] = [each for example, each in zip(examples, answer_scores, strict=True) if not example.answers]
    results: dict[str, float] = {}
    for prefix, part in parts.items():
        if part:
            results[f"{prefix}exact"] = 100 * sum(each.exact for each in part) / len(part)
            results[f"{prefix}f1"] = 100 * sum(each.f1 for each in part) / len(part)
            results[f"{prefix}total"] = len(part)
    if by_model := sum(example.is_model_labelled for example in examples):
        results["model_labelled"] = by_model
    return results


def model_labelled_warning(examples: Sequence[Example]) -> str | None:
    if not (count := sum(example.is_model_labelled for example in examples)):
        return None
    return (
        f"{count} of the {len(examples)} scored questions are model-labelled, so on those a score measures agreement "
        f"with a model, and not whether an answer is right. Check each, and take {BY_MODEL} out of its {LABELLED_BY}."
    )


def retrieval_recall(examples: Sequence[Example]) -> dict[str, float]:
    """Returns the share of the answerable questions, in percent, for which a retrieved passage has a true answer."""
    found = []
    for example in (each for each in examples if each.passages and each.answers):
        texts = (normalized(passage.text) for passage in example.passages)
        found.append(any(normalized(answer.text) in text for text in texts for answer in example.answers))
    return {"retrieval_recall": 100 * sum(found) / len(found)} if found else {}


def f1_of_never_answering(examples: Sequence[Example], rules: Rules) -> float | None:
    """Returns the F1 of always saying "no answer", or None if every question has an answer."""
    if not any(example.unanswerable for example in examples):
        return None
    return score(examples, {example.id: "" for example in examples}, rules)["f1"]


def never_answering_warning(f1: float, baseline: float | None) -> str | None:
    """Returns a warning if `f1` does not beat the `baseline` from `f1_of_never_answering`."""
    if baseline is not None and f1 <= baseline:
        return f"F1 is {f1:.1f}, which is no better than never answering ({baseline:.1f})."
    return None


def threshold_curve(
    examples: Sequence[Example], predictions: Mapping[str, str], null_odds: Mapping[str, float], rules: Rules
) -> list[tuple[float, Score]]:
    """Returns EM and F1 in percent at each null threshold, from answering no question to answering all."""
    exact = f1 = float(sum(not example.answers for example in examples))
    answered = sorted((e for e in examples if e.id in predictions), key=lambda example: null_odds[example.id])
    # The official scorer reports 0 for "answer nothing", which only does that when all the odds are above 0.
    lowest = null_odds[answered[0].id] if answered else 1.0
    totals = {0.0 if lowest > 0 else lowest - 1: (exact, f1)}
    for example in answered:
        prediction = predictions[example.id]
        gain = (
            score_answer(example, prediction, rules)
            if example.answers
            else Score(*[-float(bool(without_marker(prediction, example)))] * 2)
        )
        exact, f1 = exact + gain.exact, f1 + gain.f1
        totals[null_odds[example.id]] = exact, f1  # No threshold can separate questions with equal odds.
    return [(odds, Score(*(100 * total / len(examples) for total in pair))) for odds, pair in totals.items()]


def best_thresholds(curve: list[tuple[float, Score]]) -> dict[str, float]:
    results: dict[str, float] = {}
    for name in Score._fields:
        threshold, best = max(curve, key=lambda point: getattr(point[1], name))
        results |= {f"best_{name}": getattr(best, name), f"best_{name}_thresh": threshold}
    return results


class SpanCounts(NamedTuple):
    """Counts of spans, for one question or summed over many. An empty set counts as the one answer "none"."""

    given: Any
    true: Any
    exact: Any
    given_overlap: Any  # For each given span, the largest share of it that one true span covers.
    true_overlap: Any

    @classmethod
    def of(cls, example: Example, texts: Iterable[str], language: str) -> "SpanCounts":
        given = sorted({normalised(text, language) for text in texts if without_marker(text, example)})
        truths = sorted({normalised(answer.text, language) for answer in example.answers})
        sizes = max(len(given), 1), max(len(truths), 1)
        if not truths or given in ([], [""]):
            return cls(*sizes, *[int(not truths and not any(given))] * 3)
        shared = np.array([_longest_shared(truths, text) for text in given])
        given_lengths, true_lengths = (np.maximum(list(map(len, each)), 1) for each in (given, truths))
        overlaps = float((shared.max(1) / given_lengths).sum()), float((shared.max(0) / true_lengths).sum())
        return cls(*sizes, len({*given} & {*truths}), *overlaps)

    @property
    def score(self) -> Score:
        """Returns whether the whole set is right, and its overlap F1."""
        return Score(float(self.exact == self.given == self.true), float(self.shares()["span_overlap_f1"]))

    def shares(self) -> dict[str, Any]:
        shares: dict[str, Any] = {}
        matches = {"exact": (self.exact, self.exact), "overlap": (self.given_overlap, self.true_overlap)}
        for match, (of_given, of_true) in matches.items():
            precision, recall = of_given / self.given, of_true / self.true
            figures = {"precision": precision, "recall": recall, "f1": harmonic_mean(precision, recall)}
            shares |= {f"span_{match}_{name}": value for name, value in figures.items()}
        return shares


def harmonic_mean(a: Any, b: Any) -> Any:
    return 2 * a * b / (a + b + (a + b == 0))


def _longest_shared(truths: Sequence[str], text: str) -> list[int]:
    """Measures the longest substring shared with each truth. As in the official scorer, difflib's autojunk is on."""
    matcher, sizes = SequenceMatcher(b=text), []
    for truth in truths:
        matcher.set_seq1(truth)
        sizes.append(matcher.find_longest_match().size)
    return sizes
