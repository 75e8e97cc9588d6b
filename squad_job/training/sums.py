"""Lays out all that micro-batches and ranks add up, in a few long vectors: the metrics, and then the gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from squad_job.model.kernels.plain.kernels import Kernels

_SMALL = 1 << 16  # Tensors with fewer values share a bundle.
_LONGEST_VECTOR = 1 << 30  # TensorFlow, Gloo and MPI count some sizes in int32.
# The length of a vector that is sent while the backward pass goes on. Eight GPUs at 150 GB/s add up so many values in
# 1 ms, which is about what a further program and its allreduce cost the host.
_OVERLAPPED_VECTOR, _MOST_OVERLAPPED = 22_000_000, 12
_NORM_ROW = 1 << 10
_ALIGNMENT = 16  # TensorFlow splits a vector without copying it where each piece begins at such a multiple.
_ONE_HOT_ROWS = 1024  # An embedding table up to this size gets its gradient from one matmul.
_BLOCK = 128


class Bundle:
    """Joins some of a list's tensors in one vector, as each input of a program costs the host time, however small."""

    def __init__(self, shapes: dict[int, tf.TensorShape]) -> None:
        self.shapes = shapes  # of the tensors that it joins, by their indices in the whole list
        self.sizes = [shape.num_elements() for shape in shapes.values()]
        self.shape = [sum(self.sizes)] if len(shapes) > 1 else next(iter(shapes.values()))  # A lone one keeps its own.

    def joined(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat([tf.reshape(tensors[n], [size]) for n, size in zip(self.shapes, self.sizes, strict=True)], 0)

    def split(self, vector: tf.Tensor) -> dict[int, tf.Tensor]:
        pieces = tf.split(vector, self.sizes) if len(self.sizes) > 1 else [vector]
        return {n: tf.reshape(piece, shape) for (n, shape), piece in zip(self.shapes.items(), pieces, strict=True)}


def bundles_of(shapes: Sequence[tf.TensorShape]) -> list[Bundle]:
    """Makes one bundle of all the small tensors, and one of each of the others."""
    small = {number: shape for number, shape in enumerate(shapes) if shape.num_elements() < _SMALL}
    large = [{number: shape} for number, shape in enumerate(shapes) if number not in small]
    return [Bundle(each) for each in (small, *large) if each]


class SumsLayout:
    """Says where the pieces lie in the vectors. The first piece is the metrics, and each other is a bundle.

    A model of under a billion weights has one vector, unless its allreduce is `overlapped` with the backward pass,
    which finishes the last vector first. `compiled` says whether the methods will run inside XLA.
    """

    def __init__(self, metrics: int, shapes: list[tf.TensorShape], *, compiled: bool, overlapped: bool) -> None:
        self._shapes, self._compiled, self.bundles = shapes, compiled, bundles_of(shapes)
        self._lengths = [metrics, *(sum(bundle.sizes) for bundle in self.bundles)]  # of the pieces, without padding
        sizes = [length + -length % _ALIGNMENT for length in self._lengths]
        longest = _LONGEST_VECTOR
        if overlapped and sum(sizes) > 2 * _OVERLAPPED_VECTOR:
            longest = min(max(_OVERLAPPED_VECTOR, sum(sizes) // _MOST_OVERLAPPED), longest)
        self.sizes = _bucketed(sizes, longest)  # of each vector's pieces, with their padding
        self.metrics_size = self.sizes[0][0]
        self.specs = [tf.TensorSpec([sum(sizes)]) for sizes in self.sizes]
        self.piece_specs = [tf.TensorSpec([size]) for sizes in self.sizes for size in sizes]

    def joined(self, metrics: tf.Tensor, by_lane: Sequence[Sequence[Any]], kernels: Kernels) -> list[tf.Tensor]:
        """Flattens the metrics and gradients into the allreduce's vectors. `by_lane[weight][lane]` is a gradient."""
        gradients = list(map(self._dense_sum, by_lane, self._shapes))
        pieces = [metrics, *(bundle.joined(gradients) for bundle in self.bundles)]
        if len(self.bundles[0].sizes) > 1:  # XLA would merge the two joins, and then copy so many pieces twice.
            (pieces[1],) = kernels.behind_barrier(pieces[1])
        padded = (_padded(piece, spec) for piece, spec in zip(pieces, self.piece_specs, strict=True))
        return [tf.concat(list(itertools.islice(padded, len(sizes))), 0) for sizes in self.sizes]

    def without_gradients(self, metrics: tf.Tensor) -> list[tf.Tensor]:
        """Returns vectors that begin with these metrics, and are otherwise zeros."""
        return [_padded(metrics, self.specs[0]), *(tf.zeros(spec.shape) for spec in self.specs[1:])]

    def pieces(self, vectors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Splits the flat vectors into the metrics and each bundle of gradients, padded. Outside XLA, as views."""
        return [piece for vector, sizes in zip(vectors, self.sizes, strict=True) for piece in tf.split(vector, sizes)]

    def trimmed(self, pieces: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Drops the pieces' padding, which leaves the metrics, and then each bundle's vector."""
        return [each[:n] if each.shape != [n] else each for each, n in zip(pieces, self._lengths, strict=True)]

    def gradient_norm(self, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the gradients' norm, which must have the same bits on every rank, or their weights drift apart.

        GPUs of one kind add in the same order. For other devices or numbers of threads, the additions whose order may
        differ are in float64, so the result almost always rounds to the same float32.
        """
        gradients = [vectors[0][self.metrics_size :], *vectors[1:]]
        if not self._compiled:  # A float64 copy would be too large. Each row is added up by one thread.
            gradients = [tf.math.reduce_euclidean_norm(rows, 1) for each in gradients for rows in _in_rows(each)]
        squares = tf.add_n([tf.reduce_sum(tf.square(tf.cast(each, tf.float64))) for each in gradients])
        return tf.sqrt(tf.cast(squares, tf.float32))

    def _dense_sum(self, gradients: Sequence[Any], shape: tf.TensorShape) -> tf.Tensor:
        """Adds up one weight's gradients from several lanes, as a dense tensor.

        An embedding's come as (rows, indices), with repeats that clipping, decay and Horovod all mishandle.
        """
        if not isinstance(gradients[0], tuple):
            return tf.add_n(gradients) if len(gradients) > 1 else gradients[0]
        rows, indices = (tf.concat(each, 0) for each in zip(*gradients, strict=True))
        # XLA's scatter adds in any order, which is slow where many rows meet. Told to repeat exactly, it is serial.
        if self._compiled and (shape[0] <= _ONE_HOT_ROWS or is_op_determinism_enabled()):
            return sum_by_index(tf.reshape(rows, [-1, shape[1:].num_elements()]), indices, shape[0])
        return tf.math.unsorted_segment_sum(rows, indices, shape[0])


def _bucketed(sizes: list[int], longest: int) -> list[list[int]]:
    """Groups sizes into buckets of about `longest`, from the last back. The first two join the first bucket."""
    vectors: list[list[int]] = [[]]
    for size in reversed(sizes[2:]):
        if vectors[0] and sum(vectors[0]) + size > longest:
            vectors.insert(0, [])
        vectors[0].insert(0, size)
    return [sizes[:2] + vectors[0], *vectors[1:]]


def _padded(vector: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return tf.pad(vector, [[0, spare]]) if (spare := spec.shape[0] - vector.shape[0]) else vector


def _in_rows(vector: tf.Tensor) -> list[tf.Tensor]:
    """Returns views of a vector as full rows, and as one row with the rest."""
    whole = vector.shape[0] - vector.shape[0] % _NORM_ROW
    return [tf.reshape(vector[:whole], [-1, _NORM_ROW]), vector[whole:][None]]


def sum_by_index(rows: tf.Tensor, indices: tf.Tensor, count: int) -> tf.Tensor:
    """Computes `unsorted_segment_sum` by matmuls: it sorts the rows by index, and adds them up in blocks."""
    if count <= _ONE_HOT_ROWS:
        return tf.matmul(tf.one_hot(indices, count, axis=0), rows)
    size = tf.size(indices)
    order = tf.pad(tf.argsort(indices, stable=True), [[0, -size % _BLOCK]])
    ids = tf.reshape(tf.where(tf.range(tf.size(order)) < size, tf.gather(indices, order), count), [-1, _BLOCK])
    blocks = tf.reshape(tf.gather(rows, order), [-1, _BLOCK, rows.shape[-1]])
    in_block = tf.matmul(tf.cast(ids[:, :, None] == ids[:, None], rows.dtype), blocks)
    # An id that runs on into later blocks is the first in each of them.
    later = tf.range(tf.shape(ids)[0])[:, None, None] < tf.range(tf.shape(ids)[0])
    runs_on = tf.cast(later & (ids[:, :, None] == ids[:, 0]), rows.dtype)
    totals = tf.reshape(in_block, [-1, rows.shape[-1]])
    totals += tf.matmul(tf.reshape(runs_on, [tf.size(ids), -1]), in_block[:, 0])
    # Each id's first place, by a search of the blocks and then of one block.
    wanted = tf.range(count)
    block = tf.minimum(tf.reduce_sum(tf.cast(ids[:, -1] < wanted[:, None], tf.int32), 1), tf.shape(ids)[0] - 1)
    column = tf.reduce_sum(tf.cast(tf.gather(ids, block)[:, :-1] < wanted[:, None], tf.int32), 1)
    first = block * _BLOCK + column
    return tf.where((tf.gather(tf.reshape(ids, [-1]), first) == wanted)[:, None], tf.gather(totals, first), 0.0)
