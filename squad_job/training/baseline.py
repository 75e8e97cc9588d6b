"""Scores the model that a run starts from, so that the run can say whether it helped. It runs on rank 0."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from squad_job.config import Config
from squad_job.config.groups import LengthSettings, MethodSettings, OptimizerSettings
from squad_job.config.paths import cache_dir_of
from squad_job.data.cache import Windowing
from squad_job.data.overlap import context_hash
from squad_job.data.question_sets import QuestionSet
from squad_job.errors import InputError, count_of
from squad_job.evaluation.results import led_by_first
from squad_job.evaluation.score_sheet import ScoreSheet
from squad_job.inference.answering import decode_set
from squad_job.model.files.record import RunRecord
from squad_job.runtime.files import fingerprint
from squad_job.tasks.base import Task, task_class_of
from squad_job.version import VERSION

log = logging.getLogger(__name__)

# A forward pass costs a third of a step, so this share of the windows that the run trains on adds about 5% to it.
_SHARE_OF_TRAINING = 0.15
_ALWAYS_AFFORDED = 2000  # questions
_ONLY_FOR_TRAINING = {
    *(each.name for group in (LengthSettings, OptimizerSettings, MethodSettings) for each in fields(group)),
    *("training data", "split into folds", "dropout", "negative_ratio", "max_train_samples"),
}


class Baseline:
    """The starting model's scores on the held-out sets, which are cached for a resume and for other runs."""

    def __init__(
        self,
        task: Task,
        windowing: Windowing,
        sets: Sequence[QuestionSet],
        settings: Config,
        record: RunRecord,
        windows_trained: int,
    ) -> None:
        self._task, self._windowing, self._whole_sets, self._settings = task, windowing, sets, settings
        affordable = _SHARE_OF_TRAINING * windows_trained / sum(len(each.windows) for each in sets)
        self._share = min(max(affordable, _ALWAYS_AFFORDED / sum(each.questions for each in sets)), 1)
        inputs = {name: value for name, value in record["course"].items() if name not in _ONLY_FOR_TRAINING}
        how = [
            VERSION,
            record["defaults_version"],
            settings.precision,
            self._share,
            [sorted(each.seen) for each in sets],
        ]
        self._key = fingerprint([inputs, record["judging"], record["architecture"], how])

    def cached(self) -> dict[str, ScoreSheet] | None:
        with suppress(InputError):
            return {each.name: ScoreSheet.read(self._path(number)) for number, each in enumerate(self._whole_sets)}
        return None

    def windows(self) -> list[Any]:
        """Returns the windows of each set, to run the starting model over."""
        log.info(
            "Scoring the starting model on %s", count_of(sum(len(each.examples) for each in self._sets), "question")
        )
        return [each.windows for each in self._sets]

    def score(self, outputs: list[list[Any]]) -> dict[str, ScoreSheet]:
        """Scores the outputs of `windows`. A head for one answer is read so, even if the run teaches it several."""
        source, settings = self._task.source, self._settings
        if bool(settings.multi_span) != source.is_multi_span:
            settings = replace(settings, multi_span=source.is_multi_span, span_threshold=None)
            settings = replace(settings, null_score_diff_threshold=0)
        task = task_class_of(source, settings)(source, settings)
        decoded = {each.name: decode_set(task, each, own) for each, own in zip(self._sets, outputs, strict=True)}
        sheets = {name: results.sheet for name, results in led_by_first(decoded).items()}
        for number, sheet in enumerate(sheets.values()):
            self._path(number).parent.mkdir(parents=True, exist_ok=True)
            sheet.write(self._path(number))
        return sheets

    @cached_property
    def _sets(self) -> list[QuestionSet]:
        return [each if self._share == 1 else self._sample_of(each) for each in self._whole_sets]

    def _sample_of(self, questions: QuestionSet) -> QuestionSet:
        """Takes whole contexts, in the order of their hashes, until they have the set's share of questions."""
        counts, chosen, taken = Counter(example.context for example in questions.examples), set(), 0
        for context in sorted(counts, key=context_hash):
            if taken < self._share * questions.questions:
                chosen.add(context)
                taken += counts[context]
        examples = [example for example in questions.examples if example.context in chosen]
        return replace(questions, examples=examples, windows=self._windowing.make(examples))

    def _path(self, number: int) -> Path:
        return cache_dir_of(self._settings) / "baselines" / f"{self._key[:32]}-{number}.json"
