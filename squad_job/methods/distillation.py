"""Distillation: the student also learns its teachers' logits, which are computed once and cached."""

import gc
import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from squad_job.config import Config
from squad_job.config.paths import readable_caches_of, shared_cache_of
from squad_job.data.batches import Batch, Batcher
from squad_job.data.cache.teacher_logits import TeacherCache
from squad_job.data.order import Stream
from squad_job.data.question_sets import QuestionSet
from squad_job.data.windows import NO_LABEL
from squad_job.inference.evaluator import Evaluator
from squad_job.inference.fitness import load_fit_model
from squad_job.methods.base import LearningPlan, Method
from squad_job.model.kernels.positions import MASKED
from squad_job.model.weights import Model
from squad_job.runs.identity import content
from squad_job.runtime.cluster import Cluster
from squad_job.runtime.files import fingerprint
from squad_job.tasks.base import Batches, Task
from squad_job.tasks.choosing import open_teacher_or_member
from squad_job.tasks.extractive import Extractive
from squad_job.tasks.span_objective import Loss, SpanObjective

log = logging.getLogger(__name__)

_WINDOWS_A_FILE = 4096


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
    task: Task
    settings: Config
    digest: str  # a hash of its files


class Distillation(Method):
    switch = "teacher"

    def __init__(self, settings: Config, task: Task, cluster: Cluster) -> None:
        super().__init__(settings, task, cluster)
        self._teachers = list(map(self._checked_teacher, settings.teacher))
        digests = [teacher.digest for teacher in self._teachers]
        self.contents = {"teacher": content("teacher", " ".join(settings.teacher), fingerprint(digests))}

    def applied_to(self, plan: LearningPlan, model: Model) -> LearningPlan:
        objective, batcher = plan.objective, plan.batcher
        assert isinstance(objective, SpanObjective)
        assert isinstance(batcher, Batcher)
        loss = distilled(objective.loss, self._settings.distill_alpha, self._settings.distill_temperature)
        blank = replace(batcher, soft_labels=lambda _: np.zeros((2, 0)))  # It gives a batch the right shape.
        return replace(plan, objective=replace(objective, loss=loss), batcher=blank)

    def with_data(self, batcher: Batches, train: QuestionSet, windows_taken: int) -> Batches:
        assert isinstance(batcher, Batcher)
        caches, settings = [], self._settings
        visited = Stream.of(train.windows, settings.seed, settings.negative_ratio).visited(windows_taken)
        for teacher in self._teachers:
            caches.append(self._logits_of(teacher, train, visited))
            gc.collect()  # Graphs hold cycles, and the next teacher needs the memory.
        return replace(batcher, soft_labels=lambda index: np.mean([cache[index] for cache in caches], 0))

    def _checked_teacher(self, name: str) -> _Teacher:
        student, cluster = self._settings, self._cluster
        batching = "padded" if student.batching == "padded" else "auto"
        settings, source = open_teacher_or_member(replace(student, batching=batching), name, "--teacher", cluster)
        if source.encoder.behaviour != self._task.source.encoder.behaviour:
            cluster.refuse(
                f"The tokenizer of --teacher {name} differs from that of {student.model_name_or_path}, so their "
                "logits are for other tokens. Choose a teacher and a student that share a tokenizer."
            )
        assert source.files
        task = cluster.on_every_rank(lambda: Extractive(source, settings))
        return _Teacher(task, settings, cluster.on_rank_zero(source.files.digest))

    def _logits_of(self, teacher: _Teacher, train: QuestionSet, visited: np.ndarray) -> TeacherCache:
        """Returns the teacher's cached logits, after computing any that are missing for the `visited` windows."""
        cluster, settings, source = self._cluster, teacher.settings, teacher.task.source
        execution = teacher.task.execution(settings, training=False)
        precision = cluster.on_rank_zero(lambda: execution.precision)
        identity = [teacher.digest, precision, train.digest, self._task.windowing.identity]

        def open_cache() -> TeacherCache:
            cache = TeacherCache(
                readable_caches_of(settings), identity, train.windows.lengths, shared_cache_of(settings)
            )
            cache.fetch(visited)
            return cache

        cache = cluster.rank_zero_first(open_cache)
        # A host with a disk of its own may lack what another has.
        missing = visited[np.any(cluster.gather(cache.lacks(visited)), 0)]
        if len(missing):
            log.info("Running the teacher %s over %d windows", source.name, len(missing))
            evaluator = Evaluator.of(
                teacher.task, load_fit_model(source, cluster, settings), execution, cluster, settings
            )
            for first in range(0, len(missing), _WINDOWS_A_FILE):
                chosen = missing[first : first + _WINDOWS_A_FILE]
                # Use the teacher's special tokens and token types, as only one of the two models may have types.
                windows = replace(train.windows, rows=train.windows.rows[chosen], frame=source.encoder.frame)
                cluster.rank_zero_first(partial(cache.add, chosen, evaluator.run(windows).outputs))
            cluster.on_rank_zero(lambda: cache.share(missing))
        return cache
