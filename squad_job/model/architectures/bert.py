"""BERT. Its forward pass over [slots, hidden] also serves its relatives, which rename or share its modules."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.windows import Batch
from squad_job.model.architectures.base import Declared, Encoder, EncoderArchitecture, dense, lookup, norm, pair, table
from squad_job.model.kernels.dropout import Dropout, Mask
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.gpu.fused.variants import LayerSizes
from squad_job.model.kernels.layouts import Slots, by_column, by_row
from squad_job.model.kernels.operands import ACTIVATIONS, Norm, Pair, activation, to_fp32
from squad_job.model.kernels.positions import Pattern, RelativeBias
from squad_job.model.model_types import first_position, require_plain_encoder


class Bert(EncoderArchitecture):
    prefix, pytorch_class, layer_prefix = "bert", "BertForQuestionAnswering", "encoder.layer"
    # The names of a layer's modules.
    query_key_value = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output, attention_norm = "attention.output.dense", "attention.output.LayerNorm"
    expand, contract, output_norm = "intermediate.dense", "output.dense", "output.LayerNorm"
    embedding_projection: str | None = None  # the dense layer, if any, from `embedding_size` to the hidden size
    # The names of the config's fields for these settings.
    inner_size, activation = "intermediate_size", "hidden_act"
    hidden_dropout, attention_dropout = "hidden_dropout_prob", "attention_probs_dropout_prob"
    attention_output_dropout: str | None = "hidden_dropout_prob"
    head_dropout: str | None = None
    has_token_types = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        require_plain_encoder(config.name_or_path, config.to_dict())
        self.require(self.activation, ACTIVATIONS)
        self.adapted = self.query_key_value[::2]
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.fused_sizes = LayerSizes(hidden, heads, heads, hidden // heads)

    def declare_weights(self) -> dict[str, Declared]:
        config, projection = self.config, self.embedding_projection
        hidden = config.hidden_size
        size = config.embedding_size if projection else hidden
        weights = table("embeddings.word_embeddings", config.vocab_size, size)
        if self.has_token_types:
            weights |= table("embeddings.token_type_embeddings", config.type_vocab_size, size)
        weights |= table("embeddings.position_embeddings", config.max_position_embeddings, size)
        weights |= norm("embeddings.LayerNorm", size) | (dense(projection, size, hidden) if projection else {})
        return weights | self.declare_layers() | dense("qa_outputs", hidden, 2)

    def declare_layers(self, *further_projections: str) -> dict[str, Declared]:
        hidden, inner, weights = self.config.hidden_size, getattr(self.config, self.inner_size), dict[str, Declared]()
        for layer in self.layers:
            for part in (*self.query_key_value, *further_projections, self.attention_output):
                weights |= dense(f"{layer}.{part}", hidden, hidden)
            weights |= norm(f"{layer}.{self.attention_norm}", hidden) | dense(f"{layer}.{self.expand}", hidden, inner)
            weights |= dense(f"{layer}.{self.contract}", inner, hidden) | norm(f"{layer}.{self.output_norm}", hidden)
        return weights

    def encoder(self, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool) -> Encoder:
        return BertEncoder(self, weights, execution, gradients=gradients)


class Layer(NamedTuple):
    query_key_value: list[Pair]
    attention_output: Pair
    attention_norm: Pair
    expand: Pair
    contract: Pair
    output_norm: Pair
    for_relative_bias: Any = ()  # a subclass's weights for its relative position bias


def _with_matrices(change: Callable[[tf.Tensor], tf.Tensor], layer: Layer) -> Layer:
    return tf.nest.map_structure(lambda each: change(each) if each.shape.rank == 2 else each, layer)


class BertEncoder:
    def __init__(
        self, architecture: Bert, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool
    ) -> None:
        self._architecture, self._config, self._weights = architecture, architecture.config, weights
        self._kernels, self._has_one_row = execution.kernels, execution.has_one_row
        self._trace_layer = partial(execution.layer, gradients=gradients)
        self._epsilon = getattr(architecture.config, "layer_norm_eps", 1e-12)  # DistilBERT's is fixed.
        self._activation = activation(getattr(architecture.config, architecture.activation))
        self._sites_a_layer = 3 if architecture.attention_output_dropout else 2  # dropout layers in each layer
        self._score_scale = (self._config.hidden_size // self._config.num_attention_heads) ** -0.5

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:  # start and end logits, [rows * width, 2]
        architecture, slots = self._architecture, Slots.of(batch, dropout.keys, has_one_row=self._has_one_row)

        def layer(x: tf.Tensor, weights: Layer, shared: Any, *, slots: Slots, sites_taken: tf.Tensor) -> tf.Tensor:
            in_layer = replace(dropout, sites_taken=sites_taken)
            x = self._attend(x, weights, self._relative_bias(shared, weights, slots, in_layer), slots, in_layer)
            return self._feed_forward(x, weights, slots, in_layer)

        run_layer, shared = self._trace_layer(layer), self._shared_by_layers()
        weights: dict[str, Layer] = {}  # by name, as ALBERT's layers share theirs
        x = embedded = self._embed(batch, slots, dropout)
        for number, name in enumerate(architecture.layers):
            if name in weights:
                weights[name] = _with_matrices(self._kernels.reused, weights[name])
            else:
                weights[name] = _with_matrices(self._kernels.as_operand, self._layer(name))
            x = run_layer(x, weights[name], shared, slots=slots, sites_taken=tf.constant(dropout.sites_taken))
            dropout.sites_taken += self._sites_a_layer
            x = x if number else self._after_first_layer(x, embedded, slots, dropout)
        matrix, bias = self._weight_and_bias("qa_outputs")
        x = self._kernels.drop(to_fp32(x), self._mask(architecture.head_dropout, slots, dropout))
        return by_row(tf.nn.bias_add(tf.matmul(x, matrix), bias), batch)

    def _shared_by_layers(self) -> Any:  # A hook for DeBERTa's relative position embeddings.
        return ()

    def _relative_bias(self, shared: Any, weights: Layer, slots: Slots, dropout: Dropout) -> RelativeBias:
        return {}

    def _after_first_layer(self, x: tf.Tensor, embedded: tf.Tensor, slots: Slots, dropout: Dropout) -> tf.Tensor:
        return x

    def _embed(self, batch: Batch, slots: Slots, dropout: Dropout) -> tf.Tensor:
        kernels, projection, x = self._kernels, self._architecture.embedding_projection, self._sum_embeddings(batch)
        mask = self._mask(self._architecture.hidden_dropout, slots, dropout)
        x = kernels.normalize_and_drop(x, self._norm(self._weight_and_bias("embeddings.LayerNorm")), mask)
        return kernels.dense(x, self._weight_and_bias(projection)) if projection else x

    def _sum_embeddings(self, batch: Batch) -> tf.Tensor:
        lookups = {
            "embeddings.word_embeddings.weight": batch.ids,
            "embeddings.position_embeddings.weight": batch.positions + first_position(self._architecture.config),
            "embeddings.token_type_embeddings.weight": batch.types,
        }
        return tf.add_n([lookup(self._weights[n], by_column(ids)) for n, ids in lookups.items() if n in self._weights])

    def _attend(self, x: tf.Tensor, weights: Layer, tables: RelativeBias, slots: Slots, dropout: Dropout) -> tf.Tensor:
        architecture, kernels = self._architecture, self._kernels
        site = dropout.next_site(getattr(self._config, architecture.attention_dropout))
        pattern = Pattern(self._config.num_attention_heads, relative_bias=tables, dropout=site)
        attended, x = kernels.project_and_attend(x, weights.query_key_value, None, slots.windows, pattern)
        mask = self._mask(architecture.attention_output_dropout, slots, dropout)
        return kernels.add_and_normalize(
            attended, weights.attention_output, mask, x, self._norm(weights.attention_norm)
        )

    def _feed_forward(self, x: tf.Tensor, weights: Layer, slots: Slots, dropout: Dropout) -> tf.Tensor:
        expanded = self._kernels.dense_and_activate(x, weights.expand, self._activation)
        mask = self._mask(self._architecture.hidden_dropout, slots, dropout)
        return self._kernels.add_and_normalize(expanded, weights.contract, mask, x, self._norm(weights.output_norm))

    def _mask(self, rate_field: str | None, slots: Slots, dropout: Dropout) -> Mask | None:  # for dropout
        return slots.mask(dropout, getattr(self._config, rate_field)) if rate_field else None

    def _layer(self, name: str) -> Layer:  # one layer's weights, with the score scale folded into the query
        architecture = self._architecture
        query, key, value = (self._weight_and_bias(f"{name}.{part}") for part in architecture.query_key_value)
        others = (self._weight_and_bias(f"{name}.{getattr(architecture, part)}") for part in Layer._fields[1:-1])
        return Layer([self._times_attention_scale(query), key, value], *others)

    def _times_attention_scale(self, query: Pair) -> Pair:
        """Scales the query's weights. That costs less than scaling every score, and keeps those within fp16's range."""
        return query[0] * self._score_scale, query[1] * self._score_scale

    def _norm(self, weights: Pair) -> Norm:
        return Norm(*weights, self._epsilon)

    def _weight_and_bias(self, name: str) -> Pair:
        return pair(self._weights, name)


ARCHITECTURE = Bert
