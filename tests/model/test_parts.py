"""A program that is cut into parts gives what the whole one does."""

import numpy as np
import pytest
import tensorflow as tf

from squad_job.model.kernels.parts import ProgramInParts
from squad_job.model.kernels.transfer import Staged

X = np.arange(4, dtype=np.float32)


def in_parts(function):
    """Returns the results, and the number of parts."""
    program, staged = ProgramInParts(function, "test"), Staged.of([X])
    return [each.numpy() for each in program(staged)], len(program.parts(staged))


def test_each_result_has_a_part_which_takes_what_earlier_ones_computed():
    weight = tf.Variable(3.0)

    def function(x):
        y, order = x * weight, tf.argsort(-x * weight)
        return [y + tf.cast(order, tf.float32), tf.gather(y, order), y * weight]

    results, count = in_parts(function)
    assert (np.array(results).tolist(), count) == ([[3, 5, 7, 9], [9, 6, 3, 0], [0, 9, 18, 27]], 3)


@pytest.mark.parametrize("wrapped", [lambda function: function, tf.function], ids=["direct", "in a function"])
def test_a_callers_change_of_a_variable_is_kept(wrapped):
    calls = tf.Variable(0.0)

    @wrapped
    def counted(x):
        calls.assign_add(1)
        return x

    assert (in_parts(lambda x: [counted(x), x + 1])[1], calls.numpy()) == (0, 1)


def test_all_results_see_the_same_random_numbers():
    (first, second), _ = in_parts(lambda x: [x + (noise := tf.random.uniform([4])), x - noise])
    assert first + second == pytest.approx(2 * X)


def test_a_tensor_of_unknown_size_may_be_shared():
    weight = tf.Variable(3.0)

    def function(x):
        chosen = tf.boolean_mask(x * weight, x > 1)
        return [tf.reduce_sum(chosen), tf.reduce_max(chosen)]

    assert in_parts(function)[0] == [15, 9]
