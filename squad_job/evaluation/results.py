"""One set's predictions, with its scores and the files that hold them."""

import logging
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, ClassVar

from squad_job.config.paths import base_name
from squad_job.data.documents.document import Passage
from squad_job.data.examples import Example
from squad_job.data.overlap import context_hash
from squad_job.errors import InputError, JobError, count_of
from squad_job.evaluation.confidence import (
    FEWEST_QUESTIONS,
    Calibration,
    Evidence,
    Fitting,
    Reliability,
    cross_fit,
    evidence_for,
)
from squad_job.evaluation.predictions import Answer, Prediction, distinct, pooled
from squad_job.evaluation.report import NEVER_ANSWERING, ScoredAnswer, render_report
from squad_job.evaluation.review import Reviewed, agreement, review_sheet
from squad_job.evaluation.score_sheet import Origin, ScoreSheet
from squad_job.evaluation.scoring import (
    Rules,
    Score,
    SpanCounts,
    f1_of_never_answering,
    model_labelled_warning,
    never_answering_warning,
    retrieval_recall,
    score_answer,
    summarise,
)
from squad_job.runtime.files import write_json, write_json_lines, write_text

log = logging.getLogger(__name__)

RESULTS_FILE = re.compile(r"eval(?:_(.+))?_results\.json")  # with its set's name
NO_ANSWER = Answer("", None, None, 0.0, 0.0, 0.0)


@dataclass(frozen=True, kw_only=True)
class Results(ABC):
    """Chooses, scores and writes one set's answers. Each task has a subclass."""

    candidate_fields: ClassVar[Sequence[str]]  # the fields of an answer that *_nbest_predictions.json has
    gives_every_answer: ClassVar[bool] = False  # Then a question's answers always come as a list.
    by_question: ClassVar[Sequence[str]] = ("examples", "predictions")  # the fields with an item for each question
    scored_as: ClassVar[type[ScoredAnswer]] = ScoredAnswer

    task: str  # the task's name, which a calibration records
    examples: Sequence[Example]
    predictions: Sequence[Prediction]
    allow_null: bool
    threshold: float = 0
    calibration: Calibration | None = None
    min_confidence: float | None = None
    language: str = "squad"
    compute_metrics: Callable[[Sequence[Example], list[dict[str, Any]]], dict[str, float]] | None = None
    caveats: Sequence[str] = ()  # warnings from before the model ran, which are already logged
    first_set: "Results | None" = None  # set on the later of several sets, as thresholds are fitted on the first
    copies: "Results | None" = None  # on the first set: its unanswerable copies, which every fit takes in too
    seen: frozenset[str] = frozenset()  # the ids of the questions that the model was trained on
    threshold_contexts: frozenset[str] = frozenset()  # the hashes of the contexts that `threshold` was fitted on
    scored_like: "Results | None" = None  # other results on the same questions, whose thresholds are reused

    @abstractmethod
    def _task_scores(self) -> dict[str, float]:
        """Returns the task's scores other than EM and F1."""

    def _write_details(self, folder: Path, prefix: str) -> None:  # noqa: B027
        """Writes the task's files other than the predictions and the n-best lists."""

    def _fit_threshold(self, numbers: Sequence[int]) -> float:
        """Returns the best threshold for the questions with these indices, if the task has one to fit."""
        return self.threshold

    def _threshold_fit_contexts(self) -> Set[str]:
        """Returns the hashes of the contexts that the threshold in use was fitted on."""
        return self.threshold_contexts

    @property
    def _null_curve(self) -> list[tuple[float, Score]]:
        """Lists the scores at each threshold for "no answer", for the report's chart."""
        return []

    def _evidence(self, answer: Answer, prediction: Prediction) -> Evidence:
        return evidence_for(answer, prediction)

    @cached_property
    def given(self) -> list[list[Answer]]:
        """Lists each question's answers. "No answer" is an empty list."""
        pairs = zip(self.thresholds, self.predictions, strict=True)
        return [[answer for answer in self._top_at(*pair, None) if answer.text] for pair in pairs]

    @property
    def threshold_in_use(self) -> float:
        return self.threshold

    @cached_property
    def thresholds(self) -> list[float]:
        """Lists the threshold that each question is scored at.

        Questions that the threshold was fitted on are cross-validated: each fold gets one that is fitted on the rest.
        """
        if self.scored_like:
            return self.scored_like.thresholds
        hashes = self._threshold_fit_contexts() if self._fittable else set()
        fitted = [n for n in self._fittable if context_hash(self.examples[n].context) in hashes] if hashes else []
        by_fold = cross_fit(self.examples, fitted, self._fit_threshold) if len(fitted) >= FEWEST_QUESTIONS else {}
        return [by_fold.get(number, self.threshold_in_use) for number in range(len(self.examples))]

    @cached_property
    def _unseen(self) -> list[int]:
        """Lists the indices of the labelled questions that the model was not trained on."""
        return [n for n, example in enumerate(self.examples) if example.labelled and example.id not in self.seen]

    @cached_property
    def _fittable(self) -> list[int]:
        """Lists the unseen questions whose labels are not a model's, which would make any answer of its seem right."""
        return [number for number in self._unseen if not self.examples[number].is_model_labelled]

    def _questions(self, numbers: Sequence[int]) -> tuple[list[Example], list[Prediction]]:
        return [self.examples[number] for number in numbers], [self.predictions[number] for number in numbers]

    def _to_fit_on(self, numbers: Sequence[int]) -> tuple[list[Example], list[Prediction]]:
        """Returns these questions, and the unanswerable copies that are put to their contexts."""
        examples, predictions = self._questions(numbers)
        if copies := self.copies:
            contexts = {example.context for example in examples}
            further = copies._questions([n for n in copies._unseen if copies.examples[n].context in contexts])
            return examples + further[0], predictions + further[1]
        return examples, predictions

    @property
    def is_of_copies(self) -> bool:
        return all(example.is_copy for example in self.examples)

    def top(self, prediction: Prediction, count: int | None = None) -> list[Answer]:
        """Lists a question's best answers, at the threshold in use."""
        return self._top_at(self.threshold_in_use, prediction, count)

    def _top_at(self, threshold: float, prediction: Prediction, count: int | None) -> list[Answer]:
        """Lists the answer at this null threshold, then the next best. Below --min_confidence, its text is blanked."""
        best = distinct([prediction.answer(threshold), *(prediction.candidates if count else ())], count or 1)
        first, *others = self._with_confidence(best, prediction)
        if not self._is_sure_enough(first):
            return [replace(first, text="", start=None, end=None, document=None, page=None)]
        return [first, *filter(self._is_sure_enough, others)]

    def pooled_by_question(self, questions: Sequence[Example]) -> "Results":
        """Turns these results, which are for each passage of the `questions` in turn, into one for each question."""
        edges = list(accumulate((len(each.passages) or 1 for each in questions), initial=0))
        predictions = []
        for question, (first, beyond) in zip(questions, pairwise(edges), strict=True):
            own = self.predictions[first:beyond]
            located = list(map(Prediction.located_in, own, question.passages))
            predictions.append(self._pooled(located) if located else own[0])
        lists: dict[str, Any] = {name: [getattr(self, name)[at] for at in edges[:-1]] for name in self.by_question}
        lists.update(examples=questions, predictions=predictions)
        return replace(self, **lists)

    def _pooled(self, located: Sequence[Prediction]) -> Prediction:
        """Ranks the answers to one question across its passages."""
        return pooled(located)

    def _with_confidence(
        self, answers: list[Answer], prediction: Prediction, fitted: Calibration | None = None
    ) -> list[Answer]:
        if not (calibration := self.calibration or fitted):
            return answers
        return [replace(a, confidence=calibration.confidence(self._evidence(a, prediction))) for a in answers]

    def _is_sure_enough(self, answer: Answer) -> bool:
        return (answer.confidence or 0) >= (self.min_confidence or 0)

    @cached_property
    def fitting(self) -> Fitting:
        return Fitting(self.task, *self._to_fit_on(self._fittable), self.rules, self.threshold)

    def new_calibration(self, model: str, data: str) -> Calibration | None:
        """Fits a calibration on the unseen questions, if there are enough."""
        return self.fitting.calibration(model, data)

    def reliability(self, fitted: Calibration | None = None) -> Reliability | None:
        """Evaluates the calibration that has just been `fitted`, or else the one in use."""
        return self.fitting.reliability(fitted or self.calibration)

    @cached_property
    def texts(self) -> dict[str, Any]:
        """Maps each id to its answer's text, as *_predictions.json does."""
        return {example.id: own[0].text if own else "" for example, own in zip(self.examples, self.given, strict=True)}

    @cached_property
    def answer_scores(self) -> list[Score]:
        return [score_answer(example, self.texts[example.id], self.rules) for example in self.examples]

    @cached_property
    def span_counts(self) -> list[SpanCounts]:
        pairs = zip(self.examples, self.given, strict=True)
        return [SpanCounts.of(example, (answer.text for answer in own), self.language) for example, own in pairs]

    @cached_property
    def rules(self) -> Rules:
        return Rules.of(self.examples, self.allow_null, self.language)

    @cached_property
    def scores(self) -> dict[str, float]:
        unseen = self._scores_of_part(self._unseen) if self.seen and self._unseen else {}
        scores = summarise(self.examples, self.answer_scores, self.rules) | self._task_scores()
        scores |= retrieval_recall(self.examples)
        return scores | {f"unseen_{name}": value for name, value in unseen.items()} | self.own_scores

    def _scores_of_part(self, numbers: Sequence[int]) -> dict[str, float]:
        scores = summarise(self._questions(numbers)[0], [self.answer_scores[number] for number in numbers], self.rules)
        return {name: scores[name] for name in ("exact", "f1", "total")}

    @cached_property
    def own_scores(self) -> dict[str, float]:
        """Returns the scores from a caller's `compute_metrics`."""
        try:
            found = self.compute_metrics(self.examples, self.summaries()) if self.compute_metrics else {}
        except Exception as error:  # As a JobError, it reaches the other ranks.
            raise JobError(f"compute_metrics failed:\n{traceback.format_exc()}") from error
        try:
            return {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError):
            raise InputError(f"compute_metrics returned {found!r:.80}. Return a dict from names to numbers.") from None

    @cached_property
    def f1_of_never_answering(self) -> float | None:
        return None if self.is_of_copies else f1_of_never_answering(self.examples, self.rules)

    @cached_property
    def sheet(self) -> ScoreSheet:
        """Returns each question's scores, with no origin yet."""
        scores = self.examples, self.answer_scores, self.span_counts
        return ScoreSheet.of(Origin("", "", {}), *scores, self.language, self.gives_every_answer, self.seen)

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Returns the 95% intervals of EM and F1, under their keys in `scores`. One context alone gives none."""
        parts = {
            "HasAns_": {example.id for example in self.examples if example.answers},
            "NoAns_": {example.id for example in self.examples if not example.answers},
            "unseen_": {self.examples[number].id for number in self._unseen},
        }
        found = self.sheet.intervals()
        for prefix, ids in parts.items():
            of_part = self.sheet.only(ids).intervals() if f"{prefix}f1" in self.scores else {}
            found |= {prefix + name: own for name, own in of_part.items() if prefix + name in self.scores}
        return found

    def shown(self, key: str) -> str:
        """Gives a score as text, with its interval."""
        interval = self.intervals.get(key)
        around = "95% interval {:.1f} to {:.1f}".format(*interval) if interval else "one context gives no interval"
        return f"{self.scores[key]:.1f} ({around})"

    def _doubt(self, example: Example, prediction: Prediction) -> float:
        """Returns how much of the model's probability speaks against a question's label."""
        return sum(each.probability * (1 - agreement(each, example, self.rules)) for each in prediction.n_best)

    @property
    def warnings(self) -> list[str]:
        too_low = never_answering_warning(self.scores["f1"], self.f1_of_never_answering)
        return [*self.caveats, *filter(None, [model_labelled_warning(self.examples), self.on_unseen, too_low])]

    @property
    def is_held_out(self) -> bool:
        return len(self.seen) < len(self.examples)

    @property
    def on_unseen(self) -> str | None:
        """Returns a sentence with the scores on the unseen questions, if the model was trained on some of the set."""
        if "unseen_total" not in (scores := self.scores):
            return None
        return (
            f"On the {count_of(int(scores['unseen_total']), 'question')} that the model was not trained on, EM is "
            f"{self.shown('unseen_exact')} and F1 is {self.shown('unseen_f1')}."
        )

    def summaries(self, top_k: int | None = None) -> list[dict[str, Any]]:
        """Returns a row with each question's best answer. With `top_k` or --multi_span, it also lists `answers`."""
        rows, are_listed = [], top_k or self.gives_every_answer
        for example, threshold, prediction in zip(self.examples, self.thresholds, self.predictions, strict=True):
            best = [summary_of(answer, example) for answer in self._top_at(threshold, prediction, top_k)]
            first = best[0] if best else summary_of(NO_ANSWER, example)
            rows.append({"id": example.id} | first | ({"answers": best} if are_listed else {}))
        return rows

    def scored_answers(self) -> list[dict[str, Any]]:
        return [
            {
                "id": example.id,
                "question": example.question,
                "answer": " | ".join(answer.text for answer in own),
                "truths": list(dict.fromkeys(truth.text for truth in example.answers)),
                "f1": score.f1,
            }
            for example, own, score in zip(self.examples, self.given, self.answer_scores, strict=True)
        ]

    def write_predictions(self, folder: Path, prefix: str, fitted: Calibration | None = None) -> None:
        """Writes the predictions and n-best lists. `fitted` gives the confidences if the model has no calibration."""
        n_best, calibration = {}, self.calibration or fitted
        for example, prediction in zip(self.examples, self.predictions, strict=True):
            rows = [
                {name: getattr(answer, name) for name in self.candidate_fields} | _source_of(answer, example)
                for answer in prediction.n_best
            ]
            if rows and calibration:
                rows[0]["confidence"] = calibration.confidence(self._evidence(prediction.n_best[0], prediction))
            n_best[example.id] = rows
        write_json(folder / f"{prefix}_predictions.json", self.texts)
        write_json(folder / f"{prefix}_nbest_predictions.json", n_best)
        self._write_details(folder, prefix)

    def write(
        self, folder: Path, prefix: str, origin: Origin, fitted: Calibration | None = None, verdict: str | None = None
    ) -> None:
        """Writes the predictions, the scores and the report, which is about the calibration just `fitted`, if any."""
        self.write_predictions(folder, prefix, fitted)
        write_json(folder / f"{prefix}_results.json", self.scores)
        examples, scores, language = self.examples, self.answer_scores, self.language
        sheet = replace(self.sheet, origin=origin)
        sheet.write(folder / f"{prefix}_marks.json")
        # --group_column is for the training files. Any other file's groups are its documents.
        group_column = None if origin.settings.get("validation_file") else origin.settings.get("group_column")
        can_doubt_labels = self.is_held_out and not self.is_of_copies and not examples[0].passages
        if can_doubt_labels and (review := review_sheet(self._reviewed(), group_column)):
            write_text(folder / f"{prefix}_review.csv", review)
        given = [  # A withheld answer is left out, as its confidence is that of the hidden text.
            self._with_confidence([*filter(self._is_sure_enough, self._top_at(threshold, each, None))], each, fitted)
            for threshold, each in zip(self.thresholds, self.predictions, strict=True)
        ]
        scored = [self.scored_as(*each, language) for each in zip(examples, given, scores, strict=True)]
        baseline = {} if self.f1_of_never_answering is None else {NEVER_ANSWERING: self.f1_of_never_answering}
        figures, reliability = self.scores | baseline, self.reliability(fitted)
        page = render_report(
            scored,
            sheet,
            figures,
            reliability,
            self._null_curve,
            self.threshold,
            self.warnings,
            self.intervals,
            verdict,
        )
        write_text(folder / f"{prefix}_report.html", page)

    def _reviewed(self) -> list[Reviewed]:
        return [
            Reviewed(each, [one.text for one in given], None if each.id in self.seen else self._doubt(each, prediction))
            for each, prediction, given in zip(self.examples, self.predictions, self.given, strict=True)
        ]

    def write_answers(self, path: Path, top_k: int | None = None) -> None:
        pairs = zip(self.examples, self.summaries(top_k), strict=True)
        write_json_lines(path, ({"id": example.id, "question": example.question} | row for example, row in pairs))


def summary_of(answer: Answer, example: Example) -> dict[str, Any]:
    return answer.summary() | _source_of(answer, example)


def _source_of(answer: Answer, example: Example) -> dict[str, Any]:
    """Names an answer's document and page, if its question was put to documents."""
    if example.document and not example.passages:
        answer = answer.located_in(Passage.whole(example.document))
    return {"document": answer.document, "page": answer.page} if example.document or example.passages else {}


# Describes a set, given its name, its results, and how to show each path.
OriginOf = Callable[[str, Results, Callable[[str], str]], Origin]


def led_by_first(by_set: Mapping[str, Results]) -> dict[str, Results]:
    """Makes the later sets use the threshold that is fitted on the first, and on any copies of its questions."""
    if len(by_set) < 2:
        return dict(by_set)
    (name, first), *others = by_set.items()
    first = replace(first, copies=next((each for _, each in others if each.is_of_copies), None))
    return {name: first} | {name: replace(each, first_set=first) for name, each in others}


def joined(parts: Sequence[Results], examples: Sequence[Example]) -> Results:
    """Joins several models' answers to parts of a set, in the order of its `examples`, as if one model gave them."""
    places = {example.id: (part, number) for part in parts for number, example in enumerate(part.examples)}
    in_order = [places[example.id] for example in examples]
    lists: dict[str, Any] = {
        name: [getattr(part, name)[number] for part, number in in_order] for name in parts[0].by_question
    }
    seen = frozenset[str]().union(*(part.seen for part in parts))
    return replace(parts[0], **lists, seen=seen, calibration=None, first_set=None, copies=None)


def combined(by_set: dict[str, dict[str, float]]) -> dict[str, float]:
    """Merges the sets' scores: the first set's under their own keys, and each named set's as NAME_key."""
    named = {f"{name}_{key}": value for name, each in by_set.items() if name for key, value in each.items()}
    return next(iter(by_set.values())) | named


def warnings_of(by_set: Mapping[str, Results]) -> dict[str, list[str]]:
    return {name: results.warnings for name, results in by_set.items()}


def seen_counts(by_set: Mapping[str, Results]) -> dict[str, int]:
    """Counts each set's questions that the model was trained on."""
    return {name: len(results.seen) for name, results in by_set.items()}


def intervals_of(by_set: Mapping[str, Results]) -> dict[str, dict[str, Any]]:
    return {name: results.intervals for name, results in by_set.items()}


def log_scores(by_set: Mapping[str, Results]) -> None:
    """Logs each set's EM and F1 with their intervals, and what they must be held against."""
    for name, results in by_set.items():
        where = f"{name}: " if name else ""
        scores = f"EM is {results.shown('exact')} and F1 is {results.shown('f1')}"
        log.info("%sOn %s, %s.", where, count_of(len(results.examples), "question"), scores)
        for caveat in filter(None, [model_labelled_warning(results.examples), results.on_unseen]):
            log.warning("%s%s", where, caveat)
        f1, baseline, where = results.scores["f1"], results.f1_of_never_answering, f"On {name}, " if name else ""
        if warning := never_answering_warning(f1, baseline):
            log.warning("%s%s", where, warning)
        elif baseline is not None:
            log.info("%sF1 is %.1f, and never answering would score %.1f.", where, f1, baseline)


def file_prefix(set_name: str) -> str:
    return f"eval_{set_name}" if set_name else "eval"


def fit_calibration(by_set: Mapping[str, Results], origin_of: OriginOf) -> Calibration | None:
    """Fits a calibration on the first set's unseen questions, and says so if they are too few."""
    name, first = next(iter(by_set.items()))
    if not first.fitting.has_enough:
        log.info(
            "No confidence is fitted: that takes %d questions that the model was not trained on%s, and there are %d",
            *(FEWEST_QUESTIONS, " and no model labelled" * ("model_labelled" in first.scores)),
            len(first.fitting.examples),
        )
    origin = origin_of(name, first, base_name)  # A calibration is published.
    return first.new_calibration(origin.model, origin.data)


def write_sets(
    by_set: Mapping[str, Results],
    folder: Path,
    origin_of: OriginOf,
    fitted: Calibration | None,
    verdicts: Mapping[str, str] | None = None,
) -> None:
    for name, results in by_set.items():
        results.write(folder, file_prefix(name), origin_of(name, results, str), fitted, (verdicts or {}).get(name))
