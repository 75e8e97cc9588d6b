"""Holds the fused kernels' source to `plain`, in Triton's interpreter."""

import json
import os

import numpy as np
import pytest
import tensorflow as tf

from squad_job.model.kernels.gpu.fused import variants
from squad_job.model.kernels.gpu.fused.check import find_fault
from squad_job.model.kernels.gpu.fused.kernels import FusedKernels
from squad_job.model.kernels.gpu.fused.variants import LayerSizes
from squad_job.model.kernels.layouts import Flat
from squad_job.model.kernels.operands import Norm
from squad_job.model.kernels.positions import Pattern
from tests.fused.interpreter import TRITON_ENVIRONMENT, Interpreter
from tests.harness import python
from tests.model.blocks import CASES, PLAIN, TOLERANCES, Draw, both_ways, largest_error

FUSED = FusedKernels(tf.float32)
PATTERNS = ["attend", "attend nearby", "attend to the past", "attend to the near past"]
NORMS = ["add and normalize", "enter a branch", "enter a branch by rms"]
# TinyBERT has 26, MiniLM 32, BERT and ModernBERT 64, and the decoders from 64 up.
HEAD_SIZES = [26, 32, 64, 80, 96, 100, 128, 256]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def interpreter():
    with Interpreter() as running, pytest.MonkeyPatch.context() as patch:
        yield running.stand_in(patch.setattr)


def assert_is_plains(name, draw, dtype=tf.float32):
    case = CASES[name](draw)
    assert largest_error(both_ways(FusedKernels(dtype), case), both_ways(PLAIN, case)) < TOLERANCES[dtype]


def test_the_built_file_is_what_the_source_gives():
    program = f"import json, {variants.__package__}.build as build; print(json.dumps(build.translated_all()))"
    is_current = python("-c", program, env=os.environ | TRITON_ENVIRONMENT).json == variants.built()
    assert is_current, "Run: make gpu-kernels"


@pytest.mark.parametrize("dtype", [tf.float32, *(pytest.param(each, marks=slow) for each in (tf.bfloat16, tf.float16))])
@pytest.mark.parametrize("name", [*PATTERNS, *NORMS, "attend with no dropout", "project, rotate and attend"])
def test_a_block_is_plains(interpreter, name, dtype):
    assert_is_plains(name, Draw(0, longest=70, others_below=24), dtype)


@slow
@pytest.mark.parametrize("name", PATTERNS)
def test_so_is_attention_in_long_windows(interpreter, name):
    assert_is_plains(name, Draw(3, longest=1030, others_below=70))


@slow
@pytest.mark.parametrize("head_dim", HEAD_SIZES)
@pytest.mark.parametrize("name", PATTERNS)
def test_and_at_each_published_size_of_head(interpreter, name, head_dim):
    draw = Draw(head_dim, longest=70)
    draw.head_dim = head_dim
    assert_is_plains(name, draw)


@slow
@pytest.mark.parametrize("features", [312, 768, 1536, 4096])
@pytest.mark.parametrize("name", NORMS)
def test_so_are_the_norms_at_each_width_that_is_built(interpreter, name, features):
    draw = Draw(features, longest=9)
    draw.features = features
    assert_is_plains(name, draw)


@pytest.mark.parametrize("longest", [70, pytest.param(1030, marks=slow)])
def test_attentions_masks_are_plains_bit_for_bit(interpreter, longest):
    """With equal scores, a value of 2^k for each of a group of keys adds up to a number whose bits are the mask."""
    draw, heads, head_dim, bits = Draw(1, longest=longest, others_below=70), 2, 128, 10
    positions = draw.mask.positions.numpy()
    values = np.tile(np.eye(head_dim)[positions // bits] * 2.0 ** (positions % bits)[:, None], heads).astype(np.float32)
    parts = [tf.zeros_like(values), tf.zeros_like(values), tf.constant(values)]
    unit = 1 / (1 - draw.site.rate) / np.repeat(draw.lengths, draw.lengths)[:, None]
    fused, plain = (
        np.round(kernels.attend(parts, draw.windows, Pattern(heads, dropout=draw.site)).numpy() / unit).astype(int)
        for kernels in (FUSED, PLAIN)
    )
    assert np.array_equal(fused, plain)
    assert np.bitwise_count(plain).sum() / (heads * np.sum(draw.lengths**2)) == pytest.approx(0.75, abs=0.02)


def test_the_norms_masks_are_plains_bit_for_bit(interpreter):
    draw = Draw(2)
    ones = tf.ones([draw.slots, draw.features])
    _, total = FUSED.end_branch(ones, None, draw.mask, 0 * ones, Norm(ones[0], None, 0.1), gives_total=True)
    assert np.array_equal(total > 0, PLAIN.drop(ones, draw.mask) > 0)


@pytest.mark.parametrize(
    ("lengths", "pattern", "blocks"),
    [
        ([128], Pattern(1), 16),
        ([32, 32, 64], Pattern(1), 1 + 1 + 4),
        ([128], Pattern(1, causal=True), 1 + 2 + 3 + 4),
        ([128], Pattern(1, sliding_radius=16), 2 + 2 + 2 + 2),
        ([32], Pattern(1), 1 + 3),  # The filler's blocks see only themselves.
    ],
)
def test_attention_visits_only_the_blocks_that_a_window_touches(interpreter, lengths, pattern, blocks):
    assert variants.for_attention("attend", "fp32", 8).rows == 32
    windows, before = Flat(*[tf.constant(lengths)] * 3, tf.zeros([len(lengths), 2], tf.uint32)), interpreter.products
    assert np.allclose(FUSED.attend([tf.ones([128, 8])] * 3, windows, pattern), 1)
    assert interpreter.products - before == 2 * blocks


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["attend", "add and normalize"])
def test_a_value_that_is_not_finite_is_not_hidden(interpreter, name, bad):
    """The step relies on that to skip an update."""
    case = CASES[name](Draw(0, longest=9))
    first = tf.tensor_scatter_nd_update(case.inputs[0], [[5, 0]], [bad])
    assert not np.isfinite(case.call(FUSED, first, *case.inputs[1:])).all()


BERT = LayerSizes(48, 2, 2, 24)
LLAMA = LayerSizes(48, 2, 1, 24, (None, 40), causal=True, pre_norm=True, centered=False)


@pytest.mark.parametrize(
    ("sizes", "precision"),
    [(BERT, "bf16"), *(pytest.param(s, p, marks=slow) for s in (BERT, LLAMA) for p in ("fp32", "fp16"))],
    ids=json.dumps,
)
def test_the_check_passes_the_true_kernels(interpreter, sizes, precision):
    assert find_fault(sizes, precision) is None


@slow
@pytest.mark.parametrize(
    ("sizes", "right", "wrong", "named"),
    [
        (BERT, "sums * shrink +", "sums +", "attention without dropout"),
        (BERT, "ahead + 1, length)", "ahead + 1, length + 1)", "attention without dropout"),
        (BERT, "d_v * gain", "d_v", "attention with dropout"),
        (BERT, "x >> 15", "x >> 14", "attention with dropout"),
        (BERT, "d_total -= _mean(d_unit, features)", "d_total -= 0", "the norm without dropout"),
        (BERT, "d_bias += d_x", "d_bias += d_total", "the norm with dropout"),
        (LLAMA, "keys >= queries - behind", "keys > queries - behind", "attention without dropout"),
        (LLAMA, "in range(group)", "in range(1)", "attention without dropout"),
        (LLAMA, "if has_d_totals:", "if False:", "the norm without dropout"),
    ],
)
def test_even_in_bf16_the_check_finds_a_small_mistake(monkeypatch, sizes, right, wrong, named):
    with Interpreter(right, wrong) as mistaken:
        mistaken.stand_in(monkeypatch.setattr)
        assert find_fault(sizes, "bf16").startswith(f"{named} has an error of")
