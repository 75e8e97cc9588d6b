"""Calls of each block on seeded random shapes, which every back end must answer as `plain` does."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from squad_job.model.kernels.dropout import Dropout, Mask
from squad_job.model.kernels.gradients import gradients_of
from squad_job.model.kernels.layouts import Flat, Rows
from squad_job.model.kernels.operands import Adapted, Norm, Update, activation, to_fp32
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.kernels.positions import Pattern, Rotation, rope_frequencies

PLAIN = Kernels(tf.float32)
TOLERANCES = {tf.float32: 3e-6, tf.bfloat16: 5e-2, tf.float16: 4e-3}


class Case(NamedTuple):
    inputs: list  # float32
    call: Callable  # takes the kernels, and then the inputs


class Draw:
    """A batch of windows, among which one is empty and one has a single token, with sizes that fill no vector."""

    def __init__(self, seed, layout="flat", longest=90, others_below=None):
        self.random = random = np.random.RandomState(seed)
        others = random.randint(2, others_below or longest, 2)
        self.lengths = random.permutation([0, 1, longest, *others]).astype(np.int32)
        self.keys = random.randint(2**32, size=(len(self.lengths), 2), dtype=np.uint32)
        self.features, self.head_dim, self.layout = random.randint(3, 70), 2 * random.randint(1, 24), layout
        self.site = Dropout(self.keys, sites_taken=seed).next_site(0.25)
        window = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in self.lengths])
        self.slots, self.mask = len(window), Mask(self.site, tf.constant(self.keys[window]), tf.constant(positions))
        if layout == "flat":
            self.windows = Flat(*map(tf.constant, (self.lengths, self.lengths, self.lengths, self.keys)))
        else:
            grids = (window + 1, positions, self.lengths[window], self.keys[window])
            self.windows = Rows(*(tf.constant(grid[None]) for grid in grids))

    def normal(self, *shape, scale=1.0):
        """Draws values that bfloat16 holds exactly, so that no back end begins with an error."""
        return to_fp32(tf.constant(self.random.randn(*shape) * scale, tf.bfloat16))

    def x(self, features=None):
        return self.normal(self.slots, features or self.features)

    def dense(self, outputs, inputs=None):
        inputs = inputs or self.features
        return [self.normal(inputs, outputs, scale=inputs**-0.5), self.normal(outputs)]

    def norm(self):
        return [self.normal(self.features), self.normal(self.features)]

    def rotation(self):
        return Rotation.at(self.mask.positions, rope_frequencies(self.head_dim, 100.0), 1.1)


def dense(draw):
    return Case([draw.x(), *draw.dense(21)], lambda kernels, x, *weights: kernels.dense(x, weights))


def multiply(**transposes):
    """Has enough work for several tiles."""

    def case(draw):
        shapes = [[2 * draw.slots + 1, 70], [70, 301]]
        turned = (transposes.get(f"transpose_{name}") for name in "ab")
        inputs = [draw.normal(*shape[:: -1 if turns else 1]) for shape, turns in zip(shapes, turned, strict=True)]
        return Case(inputs, lambda kernels, a, b: kernels.matmul(kernels.downcast(a), b, **transposes))

    return case


def adapted(draw):
    inputs = [draw.x(), draw.dense(21)[0], draw.dense(2)[0], draw.dense(21, 2)[0]]
    return Case(inputs, lambda kernels, x, *factors: kernels.dense(x, (kernels.as_operand(Adapted(*factors)), None)))


def activated(name):
    def case(draw):
        inputs = [4 * draw.x(37), tf.eye(37), draw.normal(37)]  # A product that rounded could cross ReLU's kink.
        return Case(inputs, lambda kernels, x, *weights: kernels.dense_and_activate(x, weights, activation(name)))

    return case


def gated(draw):
    inputs = [draw.x(), *draw.dense(19), *draw.dense(19)]
    return Case(inputs, lambda kernels, x, *own: kernels.gated(x, [own[:2], own[2:]], activation("silu")))


def gated_by_one_layer(draw):
    inputs = [draw.x(), draw.dense(66)[0]]
    return Case(inputs, lambda kernels, x, kernel: kernels.gated(x, [(kernel, None)], activation("gelu")))


def drop(draw):
    return Case([draw.x()], lambda kernels, x: kernels.drop(x, draw.mask))


def rms_norm(draw):
    return Case(
        [draw.x(), draw.norm()[0]], lambda kernels, x, scale: kernels.normalize(x, Norm(scale, None, 0.1, False))
    )


def normalize_and_drop(draw):
    inputs = [draw.x() + 2, *draw.norm()]
    return Case(inputs, lambda kernels, x, *norm: kernels.normalize_and_drop(x, Norm(*norm, 1e-12), draw.mask))


def add_and_normalize(draw):
    def call(kernels, x, kernel, bias, residual, *norm):
        return kernels.add_and_normalize(x, (kernel, bias), draw.mask, residual, Norm(*norm, 0.01))

    return Case([draw.x(9), *draw.dense(draw.features, 9), draw.x(), *draw.norm()], call)


def add_and_prenorm(centered):
    def call(kernels, residual, branch, *norm):
        return kernels.add_and_prenorm(residual, kernels.downcast(branch), Norm(*norm, 0.01, centered))

    return lambda draw: Case([draw.x(), draw.x(), *draw.norm()], call)


def rotate(draw):
    rotation = draw.rotation()
    return Case([draw.x(3 * draw.head_dim)], lambda kernels, x: kernels.rotate(x, rotation))


def attend(key_heads=4, sides=(), dropout=True, **options):
    def case(draw):
        def call(kernels, query, key, value, *tables):
            bias, site = dict(zip(sides, tables, strict=True)), draw.site if dropout else None
            pattern = Pattern(4, relative_bias=bias, dropout=site, **options)
            return kernels.attend([query, key, value], draw.windows, pattern)

        parts = [draw.x(heads * draw.head_dim) / 2 for heads in (4, key_heads, key_heads)]
        return Case([*parts, *(draw.normal(4, 2 * draw.slots, draw.head_dim, scale=0.5) for _ in sides)], call)

    return case


def attend_with_shared_beginnings(draw):
    """Each window begins with some of the longest one's tokens, or with all of its own, and may not read its last."""
    lengths = np.sort(draw.lengths)[::-1]
    read = np.maximum(lengths - draw.random.randint(2, size=len(lengths)), 0)
    own = np.array([read[0], *(draw.random.randint(count + 1) for count in read[1:])])
    own[2] = 0
    firsts = np.cumsum(own) - own
    tokens = np.concatenate([np.r_[: n - m, first : first + m] for n, m, first in zip(read, own, firsts, strict=True)])
    windows = Flat(*(tf.constant(each, tf.int32) for each in (own, read, lengths)), draw.keys, np.int32(tokens))
    parts = [draw.normal(own.sum(), heads * draw.head_dim, scale=0.5) for heads in (4, 2, 2)]
    pattern = Pattern(4, causal=True, dropout=draw.site)
    return Case(parts, lambda kernels, *parts: kernels.attend(parts, windows, pattern))


def project_and_attend(draw):
    def call(kernels, x, *own):
        tables = {"query": kernels.downcast(own[6]), "key": kernels.downcast(own[7])}
        pattern, projections = Pattern(2, relative_bias=tables, dropout=draw.site), [own[:2], own[2:4], own[4:6]]
        return kernels.project_and_attend(x, projections, None, draw.windows, pattern)

    hidden = 2 * draw.head_dim
    tables = [draw.normal(2, 2 * draw.slots, draw.head_dim, scale=0.2) for _ in range(2)]
    return Case([draw.x(hidden), *(each / 2 for _ in range(3) for each in draw.dense(hidden, hidden)), *tables], call)


def project_rotate_and_attend(draw):
    def call(kernels, x, *weights):
        pattern = Pattern(2, sliding_radius=7, dropout=draw.site)
        return kernels.project_and_attend(x, [weights], rotation, draw.windows, pattern)

    rotation, hidden = draw.rotation(), 2 * draw.head_dim
    return Case([draw.x(hidden), *draw.dense(3 * hidden, hidden)], call)


def take_rows(draw):
    rows = draw.random.randint(draw.slots, size=50).astype(np.int32)
    return Case([draw.x()], lambda kernels, table: kernels.take_rows(table, rows))


CASES = {
    "multiply": multiply(),
    "multiply by a transpose": multiply(transpose_b=True),
    "multiply a transpose": multiply(transpose_a=True),
    "dense": dense,
    "adapted": adapted,
    **{name: activated(name) for name in ("gelu", "gelu_new", "silu", "relu", "mish")},
    "gated": gated,
    "gated by one layer": gated_by_one_layer,
    "drop": drop,
    "rms norm": rms_norm,
    "normalize and drop": normalize_and_drop,
    "add and normalize": add_and_normalize,
    "enter a branch": add_and_prenorm(centered=True),
    "enter a branch by rms": add_and_prenorm(centered=False),
    "rotate": rotate,
    "attend": attend(),
    "attend with no dropout": attend(dropout=False),
    "attend nearby": attend(sliding_radius=5),
    "attend to the past": attend(key_heads=2, causal=True),
    "attend to the near past": attend(key_heads=1, causal=True, sliding_radius=40),
    "attend with a relative bias": attend(sides=("query", "key")),
    "attend nearby with a relative bias": attend(sides=("key",), sliding_radius=20),
    "project and attend": project_and_attend,
    "project, rotate and attend": project_rotate_and_attend,
    "take rows": take_rows,
}
FLAT_CASES = CASES | {"attend with shared beginnings": attend_with_shared_beginnings}


def both_ways(kernels, case, inputs=None):
    """Returns the results, and then the gradient of each input for seeded gradients of those."""

    def run(*inputs):
        return [to_fp32(result) for result in tf.nest.flatten(case.call(kernels, *inputs))]

    inputs = inputs or case.inputs
    results = run(*inputs)
    d_results = [np.random.RandomState(0).randn(*each.shape).astype(np.float32) for each in results]
    return [*results, *map(tf.convert_to_tensor, gradients_of(run, inputs, list(map(tf.constant, d_results))))]


def largest_error(found, expected):
    """Returns the largest of each tensor's error, as a share of its norm or of that of as many ones."""
    return max(
        np.linalg.norm(a - b) / max(np.linalg.norm(b), np.sqrt(np.size(b)))
        for a, b in zip(found, expected, strict=True)
    )


def after_adamw(kernels, seed, compiled=False):
    """Returns weights and moments after some updates, of which one is skipped for a gradient that is not finite."""
    random, found = np.random.RandomState(seed), []
    for shapes in ([[200, 181]], [[3, 7], [random.randint(1, 40)], [0], [2, 16]]):
        weights = [tf.Variable(random.randn(*shape).astype(np.float32)) for shape in shapes]
        size = sum(int(np.prod(shape)) for shape in shapes)
        moments = [tf.Variable(tf.zeros(shapes[0] if len(shapes) == 1 else size)) for _ in "mv"]

        def apply(gradient, update, weights=weights, moments=moments):
            kernels.adamw(weights, [weight.shape.rank > 1 for weight in weights], moments, gradient, update)

        apply = tf.function(apply, jit_compile=True, autograph=False) if compiled else apply
        for number in (1, 2, 3, 4):
            gradient = (random.randn(size) * random.lognormal(-6, 4, size)).astype(np.float32)
            scalars = [0.7, 0.01, 0.1, 0.9, 0.999, 0.9**number, 0.999**number, 1e-8]
            if number == 3:
                gradient[0], scalars[:2], scalars[3:5] = np.nan, [0, 0], [1, 1]
            apply(tf.constant(gradient), Update(*tf.unstack(np.float32(scalars))))
        found += [each.numpy() for each in (*weights, *moments) if each.shape.num_elements()]
    return found
