"""Runs a decoder over whole windows with no padding, and then generates one token at a time from a KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.prompts import JoinedBatch
from squad_job.model.architectures.base import lookup, pair
from squad_job.model.architectures.llama import EMBEDDINGS, Llama
from squad_job.model.generator import GRID, ROWS, Generator
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.layouts import Flat, Rows, Windows, by_column, keys_or_zeros, sizes
from squad_job.model.kernels.operands import Norm, Pair, activation, product, to_fp32
from squad_job.model.kernels.plain.kernels import Kernels
from squad_job.model.kernels.positions import MASKED, Pattern, Rotation
from squad_job.model.weights import OUTPUT_LAYER, Model

Stream = Pair  # The float32 residual and the last sublayer's output, [tokens, hidden]. The next norm adds them.


class Layer(NamedTuple):
    attention_norm: Norm
    query_key_value: list[Pair]
    qk_norms: list[Norm]  # for the queries and the keys, or empty
    attention_output: Pair
    mlp_norm: Norm
    gate: Pair
    expand: Pair
    contract: Pair


@dataclass(frozen=True)
class Layers:
    """The parts of a decoder that act on each token separately: everything but attention itself."""

    architecture: Llama
    weights: Mapping[str, Any]
    kernels: Kernels

    def layer(self, name: str) -> Layer:
        def dense(part: str) -> Pair:
            matrix, bias = pair(self.weights, f"{name}.{part}_proj")
            return self.kernels.as_operand(matrix), None if bias is None else to_fp32(bias)

        return Layer(
            self._norm(f"{name}.input_layernorm"),
            [dense(f"self_attn.{part}") for part in "qkv"],
            [self._norm(f"{name}.self_attn.{part}_norm") for part in "qk" if self.architecture.has_qk_norm],
            dense("self_attn.o"),
            self._norm(f"{name}.post_attention_layernorm"),
            *(dense(f"mlp.{part}") for part in ("gate", "up", "down")),
        )

    def embedded(self, ids: tf.Tensor) -> Stream:
        x = to_fp32(lookup(self.weights[EMBEDDINGS], ids))
        return x, self.kernels.downcast(tf.zeros_like(x))

    def rotation(self, positions: tf.Tensor) -> Rotation:
        return Rotation.at(positions, self.architecture.frequencies, self.architecture.gain)

    def before_attention(self, stream: Stream, layer: Layer, rotation: Rotation) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the residual [tokens, hidden], and q, k and v of [tokens, heads * head_dim] with RoPE applied."""
        kernels = self.kernels
        x, branch = kernels.add_and_prenorm(*stream, layer.attention_norm)
        qkv = [kernels.dense(branch, each) for each in layer.query_key_value]
        for n, norm in enumerate(layer.qk_norms):
            heads = kernels.normalize(tf.reshape(qkv[n], [-1, self.architecture.head_dim]), norm)
            qkv[n] = tf.reshape(heads, [-1, qkv[n].shape[-1]])
        return x, [kernels.rotate(qkv[0], rotation), kernels.rotate(qkv[1], rotation), qkv[2]]

    def after_attention(self, x: tf.Tensor, attended: tf.Tensor, layer: Layer) -> Stream:
        kernels = self.kernels
        x, branch = kernels.add_and_prenorm(x, kernels.dense(attended, layer.attention_output), layer.mlp_norm)
        branch = kernels.gated(branch, [layer.gate, layer.expand], activation(self.architecture.config.hidden_act))
        return x, kernels.dense(branch, layer.contract)

    def logits(self, stream: Stream) -> tf.Tensor:  # [tokens, vocabulary]
        _, x = self.kernels.add_and_prenorm(*stream, self._norm("norm"))
        table = self.weights.get(OUTPUT_LAYER, self.weights[EMBEDDINGS])
        return to_fp32(self.kernels.matmul(x, tf.convert_to_tensor(table), transpose_b=True))

    def _norm(self, name: str) -> Norm:
        return Norm(to_fp32(pair(self.weights, name)[0]), None, self.architecture.config.rms_norm_eps, centered=False)


class Tokens(NamedTuple):
    """The tokens of a batch that are computed."""

    ids: Any  # [tokens]
    positions: Any  # [tokens]
    slot_tokens: Any  # [rows * width]: each grid cell's index among `ids`, arbitrary if it is not computed
    windows: Windows

    @classmethod
    def packed(cls, batch: JoinedBatch, keys: tf.Tensor | None, *, has_one_row: bool) -> "Tokens":
        """Takes every token of the [rows, width] grid, padding too, in `by_column`'s order."""
        rows, width = batch.ids.shape
        slot_tokens = tf.reshape(tf.range(width) * rows + tf.range(rows)[:, None], [-1])
        windows = Flat.of(batch, keys) if has_one_row else Rows.of(batch, keys)
        return cls(by_column(batch.ids), by_column(batch.positions), slot_tokens, windows)

    @classmethod
    def flat(cls, batch: JoinedBatch, needed: tf.Tensor, keys: tf.Tensor | None) -> "Tokens":
        """Takes the distinct tokens among each window's first `needed`. With dropout `keys`, windows share none.

        A token's state depends only on those before it. So a prefix that windows share, such as a system prompt or the
        context of several questions, is computed once.
        """
        windows, columns = tf.range(tf.size(needed))[:, None], tf.range(tf.reduce_max(batch.lengths))
        is_real = columns < needed[:, None]
        ids = tf.gather(batch.ids[0], batch.offsets[:, None] + tf.where(is_real, columns, 0))
        are_alike = ids[:, None] == ids if keys is None else windows[:, None] == windows
        begin_alike = tf.math.cumprod(tf.cast(are_alike & is_real & is_real[:, None], tf.int32), 2) > 0
        owners = tf.reduce_min(tf.where(begin_alike, windows, tf.size(needed)), 1)  # the first to have each token
        is_own = tf.cast(owners == windows, tf.int32)

        places = tf.cast(tf.where(is_own), tf.int32)
        numbers = tf.cumsum(tf.reshape(is_own, [-1]), exclusive=True)
        tokens = tf.gather(numbers, tf.where(is_real, owners * tf.size(columns) + columns, 0))
        slot_tokens = tf.gather_nd(tokens, tf.stack([batch.segments[0] - 1, batch.positions[0]], 1))
        key_tokens = tf.boolean_mask(tokens, is_real)
        flat = Flat(tf.reduce_sum(is_own, 1), needed, batch.lengths, keys_or_zeros(keys, batch), key_tokens)
        return cls(tf.gather_nd(ids, places), places[:, 1], slot_tokens, flat)


class Cache(NamedTuple):
    """The KV cache. Each layer's keys and values are [rows, key heads, tokens, head_dim].

    The prompts' are kept separately, as they never grow. With static shapes, a question's beams share one row of them.
    """

    prompt_lengths: Any  # [rows]
    prompt_kv: list[Pair]
    generated_kv: list[Pair]
    generated_count: Any  # So many of the last tokens in `generated_kv` are real, and the rest are padding.


class Decoder(Generator):
    batch_spec = JoinedBatch(GRID, GRID, GRID, *[ROWS] * 5)

    def __init__(self, architecture: Llama, model: Model, execution: Execution, *, gradients: bool) -> None:
        self._architecture, self._config, self._model = architecture, architecture.config, model
        self._execution, self._gradients = execution, gradients
        self._kernels = kernels = execution.kernels
        cached = tf.TensorSpec([None, self._config.num_key_value_heads, None, architecture.head_dim], kernels.dtype)
        per_layer = [(cached, cached)] * len(architecture.layers)
        self.state_spec = Cache(ROWS, per_layer, per_layer, tf.TensorSpec([], tf.int32))

    def target_logits(self, batch: JoinedBatch, dropout: Dropout) -> tuple[tf.Tensor, tf.Tensor]:
        tokens = self._tokens(batch, batch.lengths - 1, dropout)
        return self._forward(tokens, batch.places, dropout)[0], batch.targets

    def begin(self, batch: JoinedBatch) -> tuple[tf.Tensor, Cache]:
        """Prefills: runs the prompts, and returns the first new token's logits and a KV cache with one row for each."""

        def prefill(batch: JoinedBatch) -> tuple[Any, ...]:
            tokens = self._tokens(batch, batch.prompt_lengths, Dropout())
            last_slots = batch.offsets + tf.maximum(batch.prompt_lengths - 1, 0)
            return tokens.slot_tokens, *self._forward(tokens, last_slots, Dropout())

        slot_tokens, logits, keys_and_values = self._execution.compiled(prefill, "prompts")(batch)
        with tf.device("/CPU:0"):  # These decide shapes, which the host would have to wait for a GPU to send back.
            rows = tf.math.count_nonzero(batch.lengths, dtype=tf.int32)  # Any others only fill out a static shape.
            lengths, heads = batch.prompt_lengths[:rows], self._config.num_key_value_heads
            slots = batch.offsets[:rows, None] + tf.minimum(tf.range(tf.reduce_max(lengths)), lengths[:, None] - 1)
        places = tf.gather(slot_tokens, slots)[:, None] * heads + tf.range(heads)[:, None]

        def cached(x: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.reshape(tf.cast(x, self._kernels.dtype), [-1, self._architecture.head_dim]), places)

        prompt_kv = tf.nest.map_structure(cached, keys_and_values)
        generated_kv = tf.nest.map_structure(lambda x: x[:, :, :0], prompt_kv)
        return logits[:rows], Cache(lengths, prompt_kv, generated_kv, tf.constant(0))

    def advance(self, tokens: tf.Tensor, state: Cache) -> tuple[tf.Tensor, Cache]:
        """Decodes one token in each row against the KV cache. Returns the next logits, and the extended cache."""
        layers, count = Layers(self._architecture, self._model.operands(), self._kernels), state.generated_count
        width, room = (sizes(kv[0][0])[2] for kv in (state.prompt_kv, state.generated_kv))  # each cache's length
        lengths = state.prompt_lengths[:, None]
        to_generated = tf.zeros_like(lengths) + (room - tf.range(room + 1))  # distances, with the new token last
        is_real = tf.concat([tf.range(width) < lengths, to_generated <= count], 1)
        distances = tf.concat([count + lengths - tf.range(width), to_generated], 1)
        masks = {
            radius: tf.where(is_real & (distances <= radius) if radius else is_real, 0.0, MASKED)[:, None, None]
            for radius in dict.fromkeys(self._architecture.sliding_radii)
        }
        rotation = layers.rotation(state.prompt_lengths + count)

        def layer(stream: Stream, weights: Layer, cached: list[Pair], bias: tf.Tensor) -> tuple[Stream, Pair]:
            x, qkv = layers.before_attention(stream, weights, rotation)
            attended, extended = self._attend_to_cache(qkv, cached[0], cached[1], bias)
            return layers.after_attention(x, attended, weights), extended

        run_layer, stream, generated_kv = self._execution.layer(layer, gradients=False), layers.embedded(tokens), []
        names, radii = self._architecture.layers, self._architecture.sliding_radii
        for name, radius, *cached in zip(names, radii, state.prompt_kv, state.generated_kv, strict=True):
            stream, extended = run_layer(stream, layers.layer(name), cached, masks[radius])
            generated_kv.append(extended)
        return layers.logits(stream), state._replace(generated_kv=generated_kv, generated_count=count + 1)

    @staticmethod
    def pick(state: Cache, rows: tf.Tensor) -> Cache:
        lengths, prompt_kv, generated_kv = Generator.pick(state[:3], rows)
        return Cache(lengths, prompt_kv, generated_kv, state.generated_count)

    def _attend_to_cache(
        self, qkv: list[tf.Tensor], prompt_kv: Pair, generated_kv: Pair, bias: tf.Tensor
    ) -> tuple[tf.Tensor, Pair]:
        """Attends from each row's new token to the cache and to itself, and returns the extended cache too."""
        # The queries that share a key head are the rows of one matmul, so no key is copied for them.
        dtype, dim, heads = self._kernels.dtype, self._architecture.head_dim, self._config.num_key_value_heads
        query, *new = (tf.reshape(tf.cast(x, dtype), [-1, heads, x.shape[1] // (heads * dim), dim]) for x in qkv)
        keys, values = (tf.concat(both, 2) for both in zip(generated_kv, new, strict=True))
        beams = query.shape[0] // prompt_kv[0].shape[0] if query.shape[0] and prompt_kv[0].shape[0] else 1

        def with_prompts(x: tf.Tensor, cached: tf.Tensor, **options: bool) -> tf.Tensor:  # x @ cached, shared by beams
            if beams == 1:
                return product(x, cached, dtype, **options)
            by_question = tf.transpose(tf.reshape(x, [-1, beams, *x.shape[1:]]), [0, 2, 1, 3, 4])
            y = product(tf.reshape(by_question, [*cached.shape[:2], -1, x.shape[3]]), cached, dtype, **options)
            y = tf.transpose(tf.reshape(y, [*by_question.shape[:4], -1]), [0, 2, 1, 3, 4])
            return tf.reshape(y, [*x.shape[:3], -1])

        scores = [with_prompts(query, prompt_kv[0], transpose_b=True), product(query, keys, dtype, transpose_b=True)]
        on_prompt, on_new = tf.split(tf.nn.softmax(tf.concat(scores, 3) + bias), [sizes(s)[3] for s in scores], 3)
        attended = with_prompts(on_prompt, prompt_kv[1]) + product(on_new, values, dtype)
        return tf.reshape(attended, [-1, qkv[0].shape[1]]), (keys, values)

    def _tokens(self, batch: JoinedBatch, needed: tf.Tensor, dropout: Dropout) -> Tokens:
        """Lays out the tokens to compute: the whole grid, or each window's first `needed` with shared prefixes once."""
        if self._execution.batching == "packed":
            return Tokens.packed(batch, dropout.keys, has_one_row=self._execution.has_one_row)
        drops = replace(dropout).next_site(self._config.attention_dropout)
        return Tokens.flat(batch, needed, dropout.keys if drops else None)

    def _forward(self, tokens: Tokens, places: tf.Tensor, dropout: Dropout) -> tuple[tf.Tensor, list[Pair]]:
        """Returns the logits [places, vocabulary], and each layer's keys and values unless this is for training."""
        architecture, config = self._architecture, self._config
        layers = Layers(architecture, self._model.operands(), self._kernels)
        rotation = layers.rotation(tokens.positions)

        def attend(stream: Stream, weights: Layer, *, radius: int | None, number: tf.Tensor) -> tuple[Any, ...]:
            x, qkv = layers.before_attention(stream, weights, rotation)
            site = replace(dropout, sites_taken=number).next_site(config.attention_dropout)
            pattern = Pattern(config.num_attention_heads, sliding_radius=radius, causal=True, dropout=site)
            attended = self._kernels.attend(qkv, tokens.windows, pattern)
            return x, attended, () if self._gradients else tuple(qkv[1:])

        def layer(stream: Stream, weights: Layer, **fixed: Any) -> tuple[Any, ...]:
            x, attended, cached = attend(stream, weights, **fixed)
            return layers.after_attention(x, attended, weights), cached

        run_layer = self._execution.layer(layer, gradients=self._gradients)
        stream, keys_and_values = layers.embedded(tokens.ids), []
        *earlier, last = ({"radius": r, "number": tf.constant(n)} for n, r in enumerate(architecture.sliding_radii))
        for name, fixed in zip(architecture.layers, earlier, strict=False):
            stream, cached = run_layer(stream, layers.layer(name), **fixed)
            keys_and_values.append(cached)
        # After the last layer's attention, only the tokens at `places` need computing.
        weights = layers.layer(architecture.layers[-1])
        x, attended, cached = attend(stream, weights, **last)
        wanted = partial(tf.gather, indices=tf.gather(tokens.slot_tokens, places))
        return layers.logits(layers.after_attention(wanted(x), wanted(attended), weights)), [*keys_and_values, cached]
