import numpy as np
import pytest
import tensorflow as tf

from benchmarks.speed.reference import usual_adamw
from squad_job.model.kernels import Kernels
from squad_job.model.weights import Weight
from squad_job.training.optimizer import AdamW, OwnOptimizer
from squad_job.training.sums import SumsVector, sum_by_index


@pytest.mark.parametrize(("size", "count"), [(1, 2000), (128, 2000), (700, 2000), (700, 5)])
def test_rows_are_summed_by_index_with_no_scatter(size, count):
    random = np.random.RandomState(size)
    # As in a batch: a few ids that fill whole blocks, the first and the last id, and many rare ones.
    indices = np.where(
        random.rand(size) < 0.7, random.choice([0, 3, count - 1], size), random.randint(count, size=size)
    )
    rows, expected = random.randn(size, 3).astype(np.float32), np.zeros((count, 3))
    np.add.at(expected, indices, rows)
    found = tf.function(sum_by_index, jit_compile=True)(rows, indices.astype(np.int32), count)
    assert found.numpy() == pytest.approx(expected, abs=1e-4)


def test_the_vector_gives_back_what_was_joined():
    tensors = [tf.random.stateless_normal(shape, [1, 2]) for shape in ([5], [3, 7], [32], [2, 8], [])]
    vector = SumsVector(5, tensors[1:])
    back = vector.shaped(vector.pieces(vector.joined(tensors, Kernels(tf.float32, compiled=False))))
    assert [each.numpy().tolist() for each in back] == [each.numpy().tolist() for each in tensors]


def adamw(variable, decay=0.0):
    return AdamW([Weight.plain("w", variable)], weight_decay=decay, beta1=0.9, beta2=0.999, epsilon=1e-7)


def test_adamw_is_the_librarys():
    start, *gradients = np.random.RandomState(0).randn(6, 4, 3).astype(np.float32) * 1e-5
    mine, theirs = tf.Variable(start), tf.Variable(start)
    ours, usual = adamw(mine), usual_adamw(weight_decay=0.0, learning_rate=0.01)
    for gradient in map(tf.constant, gradients):
        ours.apply([gradient], tf.constant(0.01), tf.constant(True))
        usual.apply_gradients([(gradient, theirs)])
    assert mine.numpy() == pytest.approx(theirs.numpy(), abs=1e-6)


@pytest.mark.parametrize("own", [False, True])
def test_a_skipped_update_changes_nothing(own):
    variable = tf.Variable([[1.0, -2.0]])
    optimizer = (
        OwnOptimizer([Weight.plain("w", variable)], tf.keras.optimizers.AdamW()) if own else adamw(variable, 0.1)
    )

    def after(gradient, wanted):
        optimizer.apply([tf.fill([1, 2], gradient)], tf.constant(0.1), tf.constant(wanted))
        return [each.numpy().tolist() for each in (variable, *(weight.variable for weight in optimizer.state()))]

    assert after(0.0, False) != after(1.0, True) == after(0.0, False)
