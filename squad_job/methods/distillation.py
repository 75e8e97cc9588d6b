"""Distillation: the student also learns its teachers' logits, which are computed once and cached."""

import gc
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from squad_job.config import Config
from squad_job.config.paths import readable_caches_of, shared_cache_of
from squad_job.data.cache import TeacherCache
from squad_job.data.order import Stream
from squad_job.data.question_sets import QuestionSet
from squad_job.data.tokens import Frame
from squad_job.data.windows import NO_LABEL, Batch, Batcher, Windows
from squad_job.errors import InputError
from squad_job.inference.loaded_model import LoadedModel
from squad_job.methods.base import FillCache, LearningPlan, Method
from squad_job.model.files.finding import ModelFiles
from squad_job.model.kernels.positions import MASKED
from squad_job.model.source import open_source
from squad_job.model.weights import Model
from squad_job.resolving import open_teacher_or_member
from squad_job.runs.identity import content
from squad_job.runtime.files import fingerprint
from squad_job.tasks.base import Task
from squad_job.tasks.extractive.loss import Loss, SpanObjective
from squad_job.tasks.extractive.task import Extractive


def distilled(label_loss: Loss, alpha: float, temperature: float) -> Loss:
    """Mixes the label loss with the KL divergence from the teachers. Logits are [windows, 2, length]."""

    def losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:
        real = (tf.range(logits.shape[-1]) < batch.lengths[:, None])[:, None]  # [windows, 1, length]
        teacher, student = (
            tf.nn.log_softmax(tf.where(real, each / temperature, MASKED)) for each in (batch.soft_labels, logits)
        )
        divergence = 0.5 * tf.reduce_sum(tf.where(real, tf.exp(teacher) * (teacher - student), 0.0), [1, 2])
        teachers_share = tf.where(batch.starts == NO_LABEL, 1.0, 1 - alpha)
        return alpha * label_loss(logits, batch) + teachers_share * temperature**2 * divergence

    return losses


class _Teacher(NamedTuple):
    files: ModelFiles
    settings: Config
    digest: str  # a hash of its files
    precision: str
    frame: Frame  # its special tokens and token types, as only one of the two models may have types


class Distillation(Method):
    switch = "teacher"

    def __init__(self, settings: Config, task: Task) -> None:
        super().__init__(settings, task)
        self._teachers = [_checked_teacher(name, settings, task) for name in settings.teacher]
        self._windowing = task.windowing.identity
        digests = [teacher.digest for teacher in self._teachers]
        self.contents = {"teacher": content("teacher", " ".join(settings.teacher), fingerprint(digests))}

    def applied_to(self, plan: LearningPlan, model: Model) -> LearningPlan:
        objective, batcher = plan.objective, plan.batcher
        assert isinstance(objective, SpanObjective)
        loss = distilled(objective.loss, self._settings.distill_alpha, self._settings.distill_temperature)
        with_empty_logits = replace(batcher, soft_labels=lambda _: np.zeros((2, 0)))  # until `with_data`
        return replace(plan, objective=replace(objective, loss=loss), batcher=with_empty_logits)

    def with_data(self, batcher: Batcher, train: QuestionSet, windows_taken: int, fill_cache: FillCache) -> Batcher:
        caches, settings = [], self._settings
        visited = Stream.of(train.windows, settings.seed, settings.negative_ratio).visited(windows_taken)
        for teacher in self._teachers:
            caches.append(self._logits_of(teacher, train, visited, fill_cache))
            gc.collect()  # Graphs hold cycles, and the next teacher needs the memory.
        return replace(batcher, soft_labels=lambda index: np.mean([cache[index] for cache in caches], 0))

    def _logits_of(
        self, teacher: _Teacher, train: QuestionSet, visited: np.ndarray, fill_cache: FillCache
    ) -> TeacherCache:
        """Returns the teacher's cached logits, after computing any that are missing for the `visited` windows."""
        settings, identity = teacher.settings, [teacher.digest, teacher.precision, train.digest, self._windowing]

        def open_cache() -> TeacherCache:
            cache = TeacherCache(
                readable_caches_of(settings), identity, train.windows.lengths, shared_cache_of(settings)
            )
            cache.fetch(visited)
            return cache

        def windows_at(chosen: np.ndarray) -> Windows:
            return replace(train.windows, rows=train.windows.rows[chosen], frame=teacher.frame)

        def open_teacher() -> LoadedModel:
            return LoadedModel(open_source(settings, teacher.files))

        return fill_cache(open_cache, visited, windows_at, open_teacher, settings)


def _checked_teacher(name: str, student: Config, task: Task) -> _Teacher:
    batching = "padded" if student.batching == "padded" else "auto"
    settings, source = open_teacher_or_member(replace(student, batching=batching), name, "--teacher")
    if source.encoder.behaviour != task.source.encoder.behaviour:
        raise InputError(
            f"The tokenizer of --teacher {name} differs from that of {student.model_name_or_path}, so their logits are "
            "for other tokens. Choose a teacher and a student that share a tokenizer."
        )
    assert source.files
    precision = Extractive(source, settings).execution(settings, training=False).precision
    return _Teacher(source.files, settings, source.files.digest(), precision, source.encoder.frame)


METHOD = Distillation
