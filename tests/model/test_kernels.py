"""Holds every block of every back end to `plain`, forward and backward, with dropout on."""

from functools import cache, partial

import numpy as np
import pytest
import tensorflow as tf

from squad_job.model.kernels.cpu import build, library
from squad_job.model.kernels.cpu.kernels import CpuKernels
from squad_job.model.kernels.gpu.kernels import GpuKernels
from squad_job.model.kernels.gradients import gradients_of
from squad_job.model.kernels.operands import Norm
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.kernels.positions import Pattern
from tests.model.blocks import CASES, FLAT_CASES, PLAIN, TOLERANCES, Draw, after_adamw, both_ways, largest_error

slow = pytest.mark.slow


def cpu(instruction_set=None, dtype=tf.float32, threads=2):
    assert library.runnable(), f"The CPU's kernels are not built. Run: {library.BUILD_COMMAND}"
    if instruction_set and instruction_set not in library.runnable():
        pytest.skip(f"this processor lacks {instruction_set}")
    return CpuKernels(dtype, library.load(instruction_set or library.runnable()[-1]), threads)


@cache
def flat_case(name, seed, longest=90):
    case = FLAT_CASES[name](Draw(seed, longest=longest))
    return case, both_ways(PLAIN, case)


@pytest.mark.parametrize("instruction_set", build.instruction_sets())
@pytest.mark.parametrize("name", FLAT_CASES)
def test_a_block_of_cpu_is_plains(name, instruction_set):
    for seed in range(2):
        case, expected = flat_case(name, seed)
        for dtype in (tf.float32, tf.bfloat16):
            assert largest_error(both_ways(cpu(instruction_set, dtype), case), expected) < TOLERANCES[dtype]


@slow
@pytest.mark.parametrize("instruction_set", build.instruction_sets())
@pytest.mark.parametrize("name", [name for name in FLAT_CASES if "attend" in name])
def test_so_is_its_attention_in_long_windows(name, instruction_set):
    case, expected = flat_case(name, 3, longest=1100)
    assert largest_error(both_ways(cpu(instruction_set), case), expected) < 1e-4  # Some sums have 3,000 terms.


def assert_gpu_is_plain(name, dtype, longest):
    case = CASES[name](Draw(0, "rows", longest))
    compiled = tf.function(
        lambda *inputs: both_ways(GpuKernels(dtype), case, inputs), jit_compile=True, autograph=False
    )
    assert largest_error(compiled(*case.inputs), both_ways(PLAIN, case)) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [tf.float32, *(pytest.param(each, marks=slow) for each in (tf.bfloat16, tf.float16))])
@pytest.mark.parametrize("name", CASES)
def test_a_block_of_gpu_is_plains(name, dtype):
    assert_gpu_is_plain(name, dtype, longest=30)


@slow
@pytest.mark.parametrize("name", [name for name in CASES if "attend" in name])
def test_so_is_its_attention_in_long_rows(name):
    assert_gpu_is_plain(name, tf.float32, longest=520)


@pytest.mark.parametrize("name", ["attend", "attend nearby", "attend to the near past"])
def test_plain_attends_alike_in_both_layouts(name):
    in_rows = both_ways(PLAIN, CASES[name](Draw(0, "rows", longest=270)))
    assert largest_error(in_rows, flat_case(name, 0, longest=270)[1]) < TOLERANCES[tf.float32]


def test_the_gradients_of_a_rows_copies_are_added_in_float32():
    for kernels in (Kernels(tf.bfloat16), cpu(dtype=tf.bfloat16)):
        table, ones = tf.ones([2, 1], tf.bfloat16), kernels.downcast(tf.ones([1000, 1]))
        (found,) = gradients_of(partial(kernels.take_rows, rows=[0] * 1000), [table], ones)
        assert tf.convert_to_tensor(found).numpy().tolist() == [[1000], [0]]


@pytest.mark.parametrize("instruction_set", build.instruction_sets())
def test_adamw_of_cpu_has_plains_very_bits(instruction_set):
    """So ranks on unlike hosts keep equal weights."""
    for ours, plains in zip(after_adamw(cpu(instruction_set), 0), after_adamw(PLAIN, 0), strict=True):
        assert np.isfinite(ours).all()
        assert np.array_equal(ours, plains)


def test_adamw_of_gpu_is_plains():
    assert largest_error(after_adamw(GpuKernels(tf.float32), 0, compiled=True), after_adamw(PLAIN, 0)) < 1e-6


def test_adamw_leaves_an_earlier_read_of_a_weight_as_it_was():
    weight, moments = tf.Variable(tf.ones([40])), [tf.Variable(tf.zeros([40])) for _ in "mv"]
    earlier = weight.read_value()
    cpu().adamw([weight], [False], moments, tf.ones([40]), [1, 0.25, 0, 0.9, 0.9, 0.9, 0.9, 0.0])
    assert (earlier.numpy().tolist(), weight.numpy().tolist()) == ([1] * 40, pytest.approx([0.75] * 40))


@pytest.mark.parametrize("name", ["gelu", "add and normalize", "attend to the past", "attend with a relative bias"])
def test_threads_change_no_bit(name):
    one, many = (both_ways(cpu(threads=threads), flat_case(name, 0)[0]) for threads in (1, 7))
    assert all(map(np.array_equal, one, many))


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["gelu", "silu", "relu", "add and normalize", "rms norm", "rotate", "attend"])
def test_a_value_that_is_not_finite_is_not_hidden(name, bad, dtype):
    """The step relies on that to skip an update."""
    case, _ = flat_case(name, 0)
    first = tf.tensor_scatter_nd_update(case.inputs[0], [[5, 0]], [bad])
    assert not np.isfinite(case.call(cpu(dtype=dtype), first, *case.inputs[1:]).numpy().astype(np.float32)).all()


def test_a_batch_with_no_tokens_gives_no_rows():
    kernels, x, none = cpu(), tf.zeros([0, 8]), tf.zeros([2], tf.int32)
    windows = Draw(0).windows._replace(query_counts=none, key_counts=none, lengths=none)
    assert kernels.attend([x] * 3, windows, Pattern(2)).shape == [0, 8]
    assert kernels.normalize(x, Norm(tf.ones([8]), None, 0.1)).shape == [0, 8]
