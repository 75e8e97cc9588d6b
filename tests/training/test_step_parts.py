import multiprocessing
import os
import subprocess

import numpy as np
import pytest
import tensorflow as tf

from squad_job.config import Config
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.weights import Weight
from squad_job.training import sums
from squad_job.training.optimizer import make_optimizer
from squad_job.training.sums import SumsLayout, bundles_of, sum_by_index
from tests.harness import ROOT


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


SHAPES = ([3, 7], [300, 301], [32], [2, 8])  # One is too large to be bundled.


def layout_of(metrics, shapes, *, compiled=False, overlapped=False):
    return SumsLayout(metrics, list(map(tf.TensorShape, shapes)), compiled=compiled, overlapped=overlapped)


def normal(seed):
    return [tf.random.stateless_normal(shape, [seed, number]) * 1e-5 for number, shape in enumerate(SHAPES)]


@pytest.mark.parametrize(("longest", "count"), [(1 << 30, 1), (1000, 2)])
def test_the_vectors_give_back_what_was_joined(monkeypatch, longest, count):
    monkeypatch.setattr(sums, "_LONGEST_VECTOR", longest)
    monkeypatch.setattr(sums, "_SMALL", 30)  # So two are too large to be bundled.
    layout, kernels = layout_of(5, SHAPES), Kernels(tf.float32)
    vectors = layout.joined(tf.range(5.0), [[each] for each in normal(0)], kernels)
    first, *others = layout.trimmed(layout.pieces(vectors))
    back = {
        n: each for bundle, own in zip(layout.bundles, others, strict=True) for n, each in bundle.split(own).items()
    }
    assert (len(vectors), len(others), first.numpy().tolist()) == (count, 3, [0, 1, 2, 3, 4])
    assert all(np.array_equal(back[number], tensor) for number, tensor in enumerate(normal(0)))
    norm = np.linalg.norm(np.concatenate([each.numpy().ravel() for each in normal(0)]).astype(float))
    assert float(layout.gradient_norm(vectors)) == pytest.approx(norm, rel=1e-6)


@pytest.mark.parametrize(("layers", "sent"), [(6, [6]), (12, [3, 3, 3, 3]), (121, [1, *[10] * 12])])
def test_only_a_large_models_gradients_are_split_to_overlap_their_allreduce(layers, sent):
    layout = layout_of(5, [[7_000_000], [768]] * layers, overlapped=True)
    assert [spec.shape[0] // 7_000_000 for spec in layout.specs] == sent


def test_the_compiled_norm_does_not_depend_on_the_order_in_which_a_kernel_adds():
    random = np.random.RandomState(0)
    gradients = (random.randn(1 << 18) * random.lognormal(0, 2, 1 << 18)).astype(np.float32)
    layout = layout_of(0, [gradients.shape], compiled=True)
    norm = tf.function(lambda vector: layout.gradient_norm([vector]), jit_compile=True)
    assert len({float(norm(random.permutation(gradients))) for _ in range(20)}) == 1


def norms_with(threads):
    """Returns our norms of some vectors, and then TensorFlow's own. It needs a process that has run no op."""
    os.environ.pop("TF_NUM_INTRAOP_THREADS", None)
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    vectors = [tf.constant(np.random.default_rng(seed).standard_normal(2_000_000, np.float32)) for seed in range(20)]
    layout = layout_of(0, [vectors[0].shape])
    return [float(layout.gradient_norm([each])) for each in vectors], [float(tf.norm(each)) for each in vectors]


def test_the_norm_does_not_depend_on_a_hosts_number_of_cores():
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as forks:  # as the harness starts ranks
        (ours, usual), (ours_with_more, usual_with_more) = forks.map(norms_with, [1, 7], chunksize=1)
    assert ours == ours_with_more
    assert usual != usual_with_more, "the threads made no difference"


def new_optimizer(*, own=False, decay=0.0, compiled=False):
    weights = [Weight(f"w{number}", tf.Variable(start)) for number, start in enumerate(normal(0))]
    given = tf.keras.optimizers.AdamW() if own else None
    execution = Execution("packed" if compiled else "flat", "fp32", 8, xla=compiled, static_shapes=compiled)
    optimizer = make_optimizer(weights, [0] * len(weights), Config(weight_decay=decay), execution, given)
    run = tf.function(optimizer.apply, jit_compile=compiled, autograph=False)

    def apply(gradients, wanted=True):
        bundled = [bundle.joined(gradients) for bundle in bundles_of([each.shape for each in gradients])]
        run(bundled, tf.constant(float(wanted)), tf.constant(0.01), tf.constant(wanted))
        return {weight.name: weight.stored() for weight in (*weights, *optimizer.state())}

    return apply


def test_adamw_is_kerass():
    apply, theirs = new_optimizer(), [tf.Variable(start) for start in normal(0)]
    usual = tf.keras.optimizers.AdamW(weight_decay=0.0, learning_rate=0.01, jit_compile=False)
    for seed in range(1, 6):
        ours = apply(normal(seed))
        usual.apply_gradients(zip(normal(seed), theirs, strict=True))
    assert max(np.abs(ours[f"w{number}"] - variable).max() for number, variable in enumerate(theirs)) < 1e-6


ADDONS_ADAMW = """
import sys, numpy as np, tensorflow as tf, tensorflow_addons as tfa
start, *steps = (list(np.load(path).values()) for path in sys.argv[2:])
variables, optimizer = [tf.Variable(each) for each in start], tfa.optimizers.AdamW(0.0, learning_rate=0.01)
for gradients in steps:
    optimizer.apply_gradients(zip(gradients, variables))
np.savez(sys.argv[1], *variables)
"""


@pytest.mark.slow
def test_adamw_is_addons(tmp_path):
    reference, apply = ROOT / ".venv-reference/bin/python", new_optimizer()
    if not reference.exists():
        pytest.skip("the environment with Addons is missing (`make test-slow` builds it)")
    files = [tmp_path / f"{seed}.npz" for seed in range(6)]
    for seed, file in enumerate(files):
        np.savez(file, *normal(seed))
    subprocess.run([reference, "-c", ADDONS_ADAMW, tmp_path / "theirs.npz", *files], check=True, env={})
    *_, ours = (apply(normal(seed)) for seed in range(1, 6))
    theirs = np.load(tmp_path / "theirs.npz").values()
    assert max(np.abs(ours[f"w{number}"] - value).max() for number, value in enumerate(theirs)) < 1e-6


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_a_skipped_update_changes_nothing(own, compiled):
    apply = new_optimizer(own=own, decay=0.1, compiled=compiled)
    before = apply(normal(1))
    after = apply([tf.fill(shape, np.nan) for shape in SHAPES], wanted=False)
    assert all(np.array_equal(before[name], after[name]) for name in before)
    assert not np.array_equal(before["w0"], apply(normal(1))["w0"])
