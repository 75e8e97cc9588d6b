"""Distillation: the student also learns its teachers' logits, which are computed once and cached."""

import gc
import logging
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from squad_job.data.batches import Batch, Batcher
from squad_job.data.windows import NO_LABEL
from squad_job.files import fingerprint
from squad_job.methods.teacher_cache import TeacherCache
from squad_job.model.attention import MASKED
from squad_job.places import readable_caches_of, shared_cache_of
from squad_job.tasks.span_objective import Loss, SpanObjective
from squad_job.training.identity import content
from squad_job.training.learning import Learning, Visits
from squad_job.training.methods import Method
from squad_job.training.question_sets import QuestionSet
from squad_job.training.task import Batches
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)

_WINDOWS_A_FILE = 4096


def distilled(label_loss: Loss, alpha: float, temperature: float) -> Loss:
    def losses(logits: tf.Tensor, batch: Batch) -> tf.Tensor:
        real = (tf.range(logits.shape[-1]) < batch.lengths[:, None])[:, None]  # [windows, 1, length]
        teacher, student = (
            tf.nn.log_softmax(tf.where(real, each / temperature, MASKED)) for each in (batch.soft_labels, logits)
        )
        divergence = 0.5 * tf.reduce_sum(tf.where(real, tf.exp(teacher) * (teacher - student), 0.0), [1, 2])
        teachers_share = tf.where(batch.starts == NO_LABEL, 1.0, 1 - alpha)
        return alpha * label_loss(logits, batch) + teachers_share * temperature**2 * divergence

    return losses


class Distillation(Method):
    def __init__(self, bench: Workbench) -> None:
        super().__init__(bench)
        self._teachers = [_checked_teacher(bench, name) for name in bench.config.teacher]
        self._digests = [teacher.files_digest() for teacher in self._teachers]
        self.contents = {"teacher": content("teacher", " ".join(bench.config.teacher), fingerprint(self._digests))}

    def applied_to(self, learning: Learning) -> Learning:
        config, objective, batcher = self._bench.config, learning.objective, learning.batcher
        assert isinstance(objective, SpanObjective)
        assert isinstance(batcher, Batcher)
        loss = distilled(objective.loss, config.distill_alpha, config.distill_temperature)
        blank = replace(batcher, soft_labels=lambda _: np.zeros((2, 0)))  # It gives a batch the right shape.
        return replace(learning, objective=replace(objective, loss=loss), batcher=blank)

    def with_data(self, batcher: Batches, train: QuestionSet, visits: Visits) -> Batches:
        assert isinstance(batcher, Batcher)
        caches, visited = [], visits.distinct(len(train.windows))
        for digest in self._digests:
            caches.append(self._logits_of(self._teachers.pop(0), digest, train, visited))
            gc.collect()  # Keras models hold cycles, and the next teacher needs the memory.
        return replace(batcher, soft_labels=lambda index: np.mean([cache[index] for cache in caches], 0))

    def _logits_of(self, teacher: Workbench, digest: str, train: QuestionSet, visited: np.ndarray) -> TeacherCache:
        student, cluster = self._bench, self._bench.cluster
        precision = cluster.from_first(lambda: teacher.execution(training=False).precision)
        identity = [digest, precision, train.digest, student.task.windowing(student.config).identity]

        def open_cache() -> TeacherCache:
            config = student.config
            cache = TeacherCache(readable_caches_of(config), identity, train.windows.lengths, shared_cache_of(config))
            cache.fetch(visited)
            return cache

        cache = cluster.in_turn(open_cache)
        # A host with a disk of its own may lack what another has.
        missing = visited[np.any(cluster.gather(cache.lacks(visited)), 0)]
        if len(missing):
            log.info("Running the teacher %s over %d windows", teacher.config.model_name_or_path, len(missing))
            teacher.require_fit_to_answer()
            evaluator = teacher.evaluator()
            for first in range(0, len(missing), _WINDOWS_A_FILE):
                chosen = missing[first : first + _WINDOWS_A_FILE]
                # Its own frame, as one of the two models may have token types and the other none.
                windows = replace(train.windows, rows=train.windows.rows[chosen], frame=teacher.encoder.frame)
                cluster.in_turn(partial(cache.add, chosen, evaluator.run(windows).outputs))
            cluster.from_first(lambda: cache.share(missing))
        return cache


def _checked_teacher(student: Workbench, name: str) -> Workbench:
    batching = "padded" if student.config.batching == "padded" else "auto"
    # As a plain number, the length does not give way to the one that the teacher was trained with.
    config = replace(student.config, batching=batching, max_seq_length=int(student.config.max_seq_length))
    teacher = Workbench.of_helper(config, name, "--teacher")
    if teacher.encoder.behaviour != student.encoder.behaviour:
        student.cluster.refuse(
            f"The tokenizer of --teacher {name} differs from that of {student.config.model_name_or_path}, so their "
            "logits are for other tokens. Choose a teacher and a student that share a tokenizer."
        )
    teacher.require_workable_settings()
    return teacher


METHOD = Distillation
