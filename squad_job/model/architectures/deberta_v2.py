"""DeBERTa-v2 and v3 have BERT's layers, with a relative position bias in attention (disentangled attention)."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from squad_job.data.windows import Batch
from squad_job.model.architectures.base import Declared, Encoder, dense, norm, table
from squad_job.model.architectures.bert import Bert, BertEncoder, Layer
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.layouts import Slots, sizes
from squad_job.model.kernels.operands import ACTIVATIONS, activation, to_fp32
from squad_job.model.kernels.positions import RelativeBias

# For each `pos_att_type`: the side of attention that gives the content, and the projection of the relative embeddings.
_BIAS_TYPES = {"c2p": ("query", "attention.self.pos_key_proj"), "p2c": ("key", "attention.self.pos_query_proj")}


class DebertaV2(Bert):
    prefix, pytorch_class = "deberta", "DebertaV2ForQuestionAnswering"
    query_key_value = ("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.fused_sizes = None  # The fused attention has no relative position bias.
        head_dim = config.hidden_size // config.num_attention_heads
        self.require("attention_head_size", [head_dim], default=head_dim)
        self.require("norm_rel_ebd", ["none", "layer_norm"], default="none")
        if not set(config.pos_att_type or ()) <= {*_BIAS_TYPES, "none"}:
            self.refuse("pos_att_type", f"Choose a model whose terms are among {' and '.join(_BIAS_TYPES)}.")
        self.position_projections = dict(
            pair for kind, pair in _BIAS_TYPES.items() if kind in (config.pos_att_type or ())
        )
        self.shares_projections = getattr(config, "share_att_key", False)
        self.buckets = getattr(config, "position_buckets", -1)
        self.max_distance = (
            config.max_relative_positions if config.max_relative_positions > 0 else config.max_position_embeddings
        )
        self.span = self.buckets if self.buckets > 0 else self.max_distance  # The table has twice as many rows.
        self.convolution_size = max(getattr(config, "conv_kernel_size", 0), 0)
        if self.convolution_size:
            self.require("conv_groups", [1], default=1)
            self.require("conv_act", ACTIVATIONS, default="tanh")
            if self.convolution_size % 2 == 0:
                self.refuse("conv_kernel_size", "Choose a model in which it is odd.")

    def is_for_another_model(self, name: str) -> bool:
        """Skips unused absolute position embeddings, which the published files have only for their pre-training."""
        return name.endswith("position_embeddings.weight") and not self.config.position_biased_input

    def declare_weights(self) -> dict[str, Declared]:
        """Lists the weights in the order of the stock class, which held the variables in release 1.0.0."""
        config, hidden = self.config, self.config.hidden_size
        size = getattr(config, "embedding_size", hidden)
        weights = table("embeddings.word_embeddings", config.vocab_size, size)
        if config.type_vocab_size:
            weights |= table("embeddings.token_type_embeddings", config.type_vocab_size, size)
        if config.position_biased_input:
            weights |= table("embeddings.position_embeddings", config.max_position_embeddings, size)
        weights |= dense("embeddings.embed_proj", size, hidden, bias=False) if size != hidden else {}
        weights |= norm("embeddings.LayerNorm", hidden)
        weights |= table("encoder.rel_embeddings", 2 * self.span, hidden) if config.relative_attention else {}
        has_own_projections = config.relative_attention and not self.shares_projections
        weights |= self.declare_layers(*(self.position_projections.values() if has_own_projections else ()))
        weights |= norm("encoder.LayerNorm", hidden) if getattr(config, "norm_rel_ebd", "") == "layer_norm" else {}
        if self.convolution_size:
            weights["encoder.conv.conv.weight"] = Declared(
                (hidden, hidden, self.convolution_size), is_dense_kernel=True
            )
            weights |= {"encoder.conv.conv.bias": Declared((hidden,))} | norm("encoder.conv.LayerNorm", hidden)
        return weights | dense("qa_outputs", hidden, 2)

    def table_rows(self, distances: np.ndarray) -> np.ndarray:
        """Maps relative positions to rows of the embeddings. Beyond half the buckets, the spacing is logarithmic."""
        if self.buckets > 0:
            exact, size = self.buckets // 2, np.abs(distances)
            ratios = np.stack([np.maximum(size, exact), np.full(size.shape, self.max_distance - 1)]) / exact
            # In float32, as PyTorch has it: where a bucket ends depends on the rounding.
            logarithm, log_of_max = np.log(ratios.astype(np.float32).astype(float)).astype(np.float32)
            far = np.ceil(logarithm / log_of_max * np.float32(exact - 1)) + exact
            distances = np.where(size <= exact, distances, far * np.sign(distances))
        return np.clip(distances + self.span, 0, 2 * self.span - 1).astype(np.int32)

    def encoder(self, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool) -> Encoder:
        return _Encoder(self, weights, execution, gradients=gradients)


class _Encoder(BertEncoder):
    _architecture: DebertaV2

    def __init__(
        self, architecture: DebertaV2, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool
    ) -> None:
        super().__init__(architecture, weights, execution, gradients=gradients)
        self._score_scale /= (1 + len(architecture.position_projections)) ** 0.5
        self._sites_a_layer += bool(self._config.relative_attention)
        self._max_length = execution.max_length
        offsets = np.arange(-self._max_length, self._max_length)  # DeBERTa's distance is query minus key.
        self._table_rows = {"query": architecture.table_rows(-offsets), "key": architecture.table_rows(offsets)}

    def _sum_embeddings(self, batch: Batch) -> tf.Tensor:
        x = super()._sum_embeddings(batch)
        is_projected = "embeddings.embed_proj.weight" in self._weights
        return to_fp32(self._kernels.dense(x, self._weight_and_bias("embeddings.embed_proj"))) if is_projected else x

    def _shared_by_layers(self) -> Any:
        if not self._config.relative_attention:
            return ()
        vectors = self._weight_and_bias("encoder.rel_embeddings")[0]
        if "encoder.LayerNorm.weight" not in self._weights:
            return vectors
        return to_fp32(
            self._kernels.normalize_and_drop(vectors, self._norm(self._weight_and_bias("encoder.LayerNorm")), None)
        )

    def _layer(self, name: str) -> Layer:
        """Returns a layer's weights, with those that project relative positions to keys and queries, if it has any."""
        layer, architecture = super()._layer(name), self._architecture
        if architecture.shares_projections or not self._config.relative_attention:
            return layer
        own = {
            side: self._weight_and_bias(f"{name}.{part}") for side, part in architecture.position_projections.items()
        }
        if "key" in own:  # It meets the tokens' keys, which are not scaled, unlike their queries.
            own["key"] = self._times_attention_scale(own["key"])
        return layer._replace(for_relative_bias=own)

    def _relative_bias(self, shared: Any, weights: Layer, slots: Slots, dropout: Dropout) -> RelativeBias:
        """Projects the relative embeddings `shared` into a table [heads, 2 * longest, head_dim] for c2p and for p2c."""
        if not self._config.relative_attention:
            return {}
        vectors = dropout.drop_shared(shared, self._config.hidden_dropout_prob)
        projections = weights.for_relative_bias or dict(zip(("key", "query"), weights.query_key_value, strict=False))
        longest = slots.windows.longest
        kernels, heads, tables = self._kernels, self._config.num_attention_heads, {}
        for side in self._architecture.position_projections:
            rows = tf.constant(self._table_rows[side])[self._max_length - longest : self._max_length + longest]
            taken = kernels.take_rows(kernels.dense(vectors, projections[side]), rows)
            tables[side] = kernels.rearranged(
                partial(tf.transpose, perm=[1, 0, 2]), tf.reshape(taken, [-1, heads, taken.shape[-1] // heads])
            )
        return tables

    def _after_first_layer(self, x: tf.Tensor, embedded: tf.Tensor, slots: Slots, dropout: Dropout) -> tf.Tensor:
        """Adds a convolution of the embeddings, as the largest models do. It must not cross into another window."""
        if not (size := self._architecture.convolution_size):
            return x
        kernels, hidden, (rows, width) = self._kernels, x.shape[-1], sizes(slots.rows.segments)
        margin = [[size // 2] * 2, [0, 0]]
        around = tf.pad(tf.reshape(embedded, [width, rows, hidden]), [*margin, [0, 0]])
        segments = tf.pad(centre := tf.transpose(slots.rows.segments), margin)
        neighbours = [
            around[n : n + width] * tf.cast(segments[n : n + width] == centre, x.dtype)[..., None] for n in range(size)
        ]
        filters, bias = self._weight_and_bias("encoder.conv.conv")
        side_by_side = tf.reshape(tf.concat(neighbours, 2), [-1, size * hidden])
        branch = to_fp32(kernels.dense(side_by_side, (tf.reshape(filters, [-1, hidden]), bias)))
        branch = kernels.drop(branch, self._mask("hidden_dropout_prob", slots, dropout))
        total = to_fp32(x) + activation(getattr(self._config, "conv_act", "tanh"))(branch)
        return kernels.normalize_and_drop(total, self._norm(self._weight_and_bias("encoder.conv.LayerNorm")), None)


ARCHITECTURE = DebertaV2
