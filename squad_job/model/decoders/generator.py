"""Runs a decoder over whole windows with no padding, and then generates one token at a time from a KV cache."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.prompts.batches import JoinedBatch
from squad_job.model.architectures.llama import Llama
from squad_job.model.decoders.layers import Layer, Layers, Stream
from squad_job.model.decoders.tokens import Tokens
from squad_job.model.generator import GRID, ROWS, Generator
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.layouts import sizes
from squad_job.model.kernels.operands import Pair, product
from squad_job.model.kernels.positions import MASKED, Pattern
from squad_job.model.weights import Model


class Cache(NamedTuple):
    """The KV cache. Each layer's keys and values are [rows, key heads, tokens, head_dim].

    The prompts' are kept separately, as they never grow. With static shapes, a question's beams share one row of them.
    """

    prompt_lengths: Any  # [rows]
    of_prompts: list[Pair]
    written: list[Pair]
    written_count: Any  # So many of the last tokens in `generated_kv` are real, and the rest are padding.


class Decoder(Generator):
    batch_spec = JoinedBatch(GRID, GRID, GRID, *[ROWS] * 5)

    def __init__(self, architecture: Llama, model: Model, execution: Execution, *, gradients: bool) -> None:
        self._architecture, self._config, self._model = architecture, architecture.config, model
        self._execution, self._gradients = execution, gradients
        self._kernels = kernels = execution.kernels
        cached = tf.TensorSpec([None, self._config.num_key_value_heads, None, architecture.depth], kernels.dtype)
        of_layers = [(cached, cached)] * len(architecture.layers)
        self.state_spec = Cache(ROWS, of_layers, of_layers, tf.TensorSpec([], tf.int32))

    def target_logits(self, batch: JoinedBatch, dropout: Dropout) -> tuple[tf.Tensor, tf.Tensor]:
        tokens = self._tokens(batch, batch.lengths - 1, dropout)
        return self._read(tokens, batch.places, dropout)[0], batch.targets

    def begin(self, batch: JoinedBatch) -> tuple[tf.Tensor, Cache]:
        def read(batch: JoinedBatch) -> tuple[Any, ...]:
            tokens = self._tokens(batch, batch.prompt_lengths, Dropout())
            last_slots = batch.offsets + tf.maximum(batch.prompt_lengths - 1, 0)
            return tokens.of_slot, *self._read(tokens, last_slots, Dropout())

        of_slot, logits, keys_and_values = self._execution.compiled(read, "prompts")(batch)
        with tf.device("/CPU:0"):  # These decide shapes, which the host would have to wait for a GPU to send back.
            rows = tf.math.count_nonzero(batch.lengths, dtype=tf.int32)  # Any others only fill out a static shape.
            lengths, heads = batch.prompt_lengths[:rows], self._config.num_key_value_heads
            slots = batch.offsets[:rows, None] + tf.minimum(tf.range(tf.reduce_max(lengths)), lengths[:, None] - 1)
        places = tf.gather(of_slot, slots)[:, None] * heads + tf.range(heads)[:, None]

        def cached(x: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.reshape(tf.cast(x, self._kernels.dtype), [-1, self._architecture.depth]), places)

        of_prompts = tf.nest.map_structure(cached, keys_and_values)
        written = tf.nest.map_structure(lambda x: x[:, :, :0], of_prompts)
        return logits[:rows], Cache(lengths, of_prompts, written, tf.constant(0))

    def advance(self, tokens: tf.Tensor, state: Cache) -> tuple[tf.Tensor, Cache]:
        layers, count = Layers(self._architecture, self._model.operands(), self._kernels), state.written_count
        width, room = (sizes(part[0][0])[2] for part in (state.of_prompts, state.written))
        lengths = state.prompt_lengths[:, None]
        of_written = tf.zeros_like(lengths) + (room - tf.range(room + 1))  # the new token is last
        is_real = tf.concat([tf.range(width) < lengths, of_written <= count], 1)
        ages = tf.concat([count + lengths - tf.range(width), of_written], 1)
        biases = {
            reach: tf.where(is_real & (ages <= reach) if reach else is_real, 0.0, MASKED)[:, None, None]
            for reach in dict.fromkeys(self._architecture.reaches)
        }
        rotation = layers.rotation(state.prompt_lengths + count)

        def layer(stream: Stream, weights: Layer, of_prompts: Pair, written: Pair, bias: tf.Tensor) -> tuple[Any, ...]:
            x, parts = layers.before_attention(stream, weights, rotation)
            attended, written = self._attend_to_cache(parts, of_prompts, written, bias)
            return layers.after_attention(x, attended, weights), written

        run_layer, stream, written = self._execution.layer(layer, gradients=False), layers.embedded(tokens), []
        names, reaches = self._architecture.layers, self._architecture.reaches
        for name, reach, *cached in zip(names, reaches, state.of_prompts, state.written, strict=True):
            stream, own = run_layer(stream, layers.layer(name), *cached, biases[reach])
            written.append(own)
        return layers.logits(stream), state._replace(written=written, written_count=count + 1)

    @staticmethod
    def pick(state: Cache, rows: tf.Tensor) -> Cache:
        lengths, of_prompts, written = Generator.pick(state[:3], rows)
        return Cache(lengths, of_prompts, written, state.written_count)

    def _attend_to_cache(
        self, parts: list[tf.Tensor], of_prompts: Pair, written: Pair, bias: tf.Tensor
    ) -> tuple[tf.Tensor, Pair]:
        """Attends from each row's new token to the cache and to itself, and returns the extended cache too."""
        # The queries that share a key head are the rows of one matmul, so no key is copied for them.
        dtype, depth, heads = self._kernels.dtype, self._architecture.depth, self._config.num_key_value_heads
        query, *new = (tf.reshape(tf.cast(x, dtype), [-1, heads, x.shape[1] // (heads * depth), depth]) for x in parts)
        keys, values = (tf.concat(both, 2) for both in zip(written, new, strict=True))
        beams = query.shape[0] // of_prompts[0].shape[0] if query.shape[0] and of_prompts[0].shape[0] else 1

        def with_prompts(x: tf.Tensor, cached: tf.Tensor, **options: bool) -> tf.Tensor:
            if beams == 1:
                return product(x, cached, dtype, **options)
            by_question = tf.transpose(tf.reshape(x, [-1, beams, *x.shape[1:]]), [0, 2, 1, 3, 4])
            y = product(tf.reshape(by_question, [*cached.shape[:2], -1, x.shape[3]]), cached, dtype, **options)
            y = tf.transpose(tf.reshape(y, [*by_question.shape[:4], -1]), [0, 2, 1, 3, 4])
            return tf.reshape(y, [*x.shape[:3], -1])

        scores = [with_prompts(query, of_prompts[0], transpose_b=True), product(query, keys, dtype, transpose_b=True)]
        old, recent = tf.split(tf.nn.softmax(tf.concat(scores, 3) + bias), [sizes(each)[3] for each in scores], 3)
        attended = with_prompts(old, of_prompts[1]) + product(recent, values, dtype)
        return tf.reshape(attended, [-1, parts[0].shape[1]]), (keys, values)

    def _tokens(self, batch: JoinedBatch, needed: tf.Tensor, dropout: Dropout) -> Tokens:
        if self._execution.batching == "packed":
            return Tokens.packed(batch, dropout.keys, has_one_row=self._execution.has_one_row)
        drops = replace(dropout).next_site(self._config.attention_dropout)
        return Tokens.flat(batch, needed, dropout.keys if drops else None)

    def _read(self, tokens: Tokens, places: tf.Tensor, dropout: Dropout) -> tuple[tf.Tensor, list[Pair]]:
        """Returns the logits [places, vocabulary], and each layer's keys and values unless this is for training."""
        architecture, config = self._architecture, self._config
        layers = Layers(architecture, self._model.operands(), self._kernels)
        rotation = layers.rotation(tokens.positions)

        def attend(stream: Stream, weights: Layer, *, reach: int | None, number: tf.Tensor) -> tuple[Any, ...]:
            x, parts = layers.before_attention(stream, weights, rotation)
            pattern = Pattern(config.num_attention_heads, reach=reach, causal=True)
            site = replace(dropout, sites_taken=number).next_site(config.attention_dropout)
            attended = self._kernels.attend(parts, tokens.windows, pattern, site)
            return x, attended, () if self._gradients else tuple(parts[1:])

        def layer(stream: Stream, weights: Layer, **fixed: Any) -> tuple[Any, ...]:
            x, attended, cached = attend(stream, weights, **fixed)
            return layers.after_attention(x, attended, weights), cached

        run_layer = self._execution.layer(layer, gradients=self._gradients)
        stream, keys_and_values = layers.embedded(tokens.ids), []
        *earlier, last = ({"reach": reach, "number": tf.constant(n)} for n, reach in enumerate(architecture.reaches))
        for name, fixed in zip(architecture.layers, earlier, strict=False):
            stream, cached = run_layer(stream, layers.layer(name), **fixed)
            keys_and_values.append(cached)
        # After the last layer's attention, only the tokens at `places` need computing.
        weights = layers.layer(architecture.layers[-1])
        x, attended, cached = attend(stream, weights, **last)
        wanted = partial(tf.gather, indices=tf.gather(tokens.of_slot, places))
        return layers.logits(layers.after_attention(wanted(x), wanted(attended), weights)), [*keys_and_values, cached]
