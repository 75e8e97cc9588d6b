"""BERT. Its forward pass over [slots, hidden] also serves its relatives, which name or share the parts otherwise."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.model.architectures.base import Architecture, Declared, Encoder, dense, norm, table
from squad_job.model.kernels.activations import activation, fusable_gelu, portable_gelu
from squad_job.model.kernels.attention import Slots, by_column, flat_attention, packed_attention, portable_attention
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.execution import Execution
from squad_job.model.kernels.layers import Mask, Pair, wide
from squad_job.model.model_types import require_plain_encoder

_ATTENTION = {"flat": flat_attention, "packed": packed_attention, "portable": portable_attention}


class Bert(Architecture):
    prefix, pytorch_class = "bert", "BertForQuestionAnswering"
    # The parts of a layer.
    query_key_value = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output, attention_norm = "attention.output.dense", "attention.output.LayerNorm"
    expand, contract, output_norm = "intermediate.dense", "output.dense", "output.LayerNorm"
    # The fields of the config that hold these.
    inner_size, activation = "intermediate_size", "hidden_act"
    hidden_dropout, attention_dropout = "hidden_dropout_prob", "attention_probs_dropout_prob"
    attention_output_dropout: str | None = "hidden_dropout_prob"
    head_dropout: str | None = None
    has_token_types = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        require_plain_encoder(config.name_or_path, config.to_dict())

    @property
    def layers(self) -> list[str]:
        """In the order in which they run. A name that comes again shares its weights."""
        return [f"encoder.layer.{n}" for n in range(self.config.num_hidden_layers)]

    @property
    def embedding_projection(self) -> str | None:
        """The dense layer that widens embeddings of `embedding_size` to the hidden size."""
        return None

    def declare_weights(self) -> dict[str, Declared]:
        config, projection = self.config, self.embedding_projection
        hidden, inner = config.hidden_size, getattr(config, self.inner_size)
        size = config.embedding_size if projection else hidden
        weights = table("embeddings.word_embeddings", config.vocab_size, size)
        if self.has_token_types:
            weights |= table("embeddings.token_type_embeddings", config.type_vocab_size, size)
        weights |= table("embeddings.position_embeddings", config.max_position_embeddings, size)
        weights |= norm("embeddings.LayerNorm", size) | (dense(projection, size, hidden) if projection else {})
        for layer in self.layers:
            for part in (*self.query_key_value, self.attention_output):
                weights |= dense(f"{layer}.{part}", hidden, hidden)
            weights |= norm(f"{layer}.{self.attention_norm}", hidden) | dense(f"{layer}.{self.expand}", hidden, inner)
            weights |= dense(f"{layer}.{self.contract}", inner, hidden) | norm(f"{layer}.{self.output_norm}", hidden)
        return weights | dense("qa_outputs", hidden, 2)

    def encoder(self, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool) -> Encoder:
        return _Encoder(self, weights, execution, gradients=gradients)


class _Layer(NamedTuple):
    query_key_value: list[Pair]
    attention_output: Pair
    attention_norm: Pair
    expand: Pair
    contract: Pair
    output_norm: Pair


def _with_matrices(change: Callable[[tf.Tensor], tf.Tensor], layer: _Layer) -> _Layer:
    return tf.nest.map_structure(lambda each: change(each) if each.shape.rank == 2 else each, layer)


class _Encoder:
    def __init__(
        self, architecture: Bert, weights: Mapping[str, tf.Variable], execution: Execution, *, gradients: bool
    ) -> None:
        self._architecture, self._config, self._weights = architecture, architecture.config, weights
        self._attention = _ATTENTION[execution.batching]
        self._kernels = execution.kernels if gradients else replace(execution.kernels, own_programs=False)
        self._epsilon = getattr(architecture.config, "layer_norm_eps", 1e-12)  # DistilBERT's is fixed.
        name = getattr(architecture.config, architecture.activation)
        self._activation = activation(name)
        self._folds_gelu = name == "gelu" and not gradients and not self._kernels.compiled

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:  # [slots, 2]
        architecture, slots = self._architecture, Slots.of(batch, dropout.keys)

        def layer(x: tf.Tensor, weights: _Layer, slots: Slots, sites_taken: tf.Tensor) -> tf.Tensor:
            own = replace(dropout, sites_taken=sites_taken)
            return self._feed_forward(self._attend(x, weights, slots, own), weights, slots, own)

        # Tracing takes seconds a layer, and this way all the layers share one trace.
        run_layer = layer if tf.executing_eagerly() else tf.function(layer, autograph=False)
        weights: dict[str, _Layer] = {}  # ALBERT uses one layer again and again.
        x = self._embed(batch, slots, dropout)
        for name in architecture.layers:
            if name in weights:
                weights[name] = _with_matrices(self._kernels.reused, weights[name])
            else:
                weights[name] = _with_matrices(self._kernels.narrowed, self._layer(name))
            x = run_layer(x, weights[name], slots, tf.constant(dropout.sites_taken))
            dropout.sites_taken += 3 if architecture.attention_output_dropout else 2
        kernel, bias = self._pair("qa_outputs")
        x = self._kernels.drop(wide(x), self._mask(architecture.head_dropout, x, slots, dropout))
        logits = tf.nn.bias_add(tf.matmul(x, kernel), bias)
        return by_column(tf.reshape(logits, [-1, tf.shape(batch.ids)[0], 2]))  # back to row by row

    def _embed(self, batch: Batch, slots: Slots, dropout: Dropout) -> tf.Tensor:
        lookups = {
            "embeddings.word_embeddings.weight": batch.ids,
            "embeddings.position_embeddings.weight": batch.positions + self._architecture.first_position,
            "embeddings.token_type_embeddings.weight": batch.types,
        }
        rows = [tf.gather(self._weights[n], by_column(ids)) for n, ids in lookups.items() if n in self._weights]
        kernels, projection = self._kernels, self._architecture.embedding_projection
        x = tf.add_n(rows)
        mask = self._mask(self._architecture.hidden_dropout, x, slots, dropout)
        x = kernels.normalize_and_drop(x, self._pair("embeddings.LayerNorm"), self._epsilon, mask)
        return kernels.dense(x, self._pair(projection)) if projection else x

    def _attend(self, x: tf.Tensor, weights: _Layer, slots: Slots, dropout: Dropout) -> tf.Tensor:
        architecture, heads = self._architecture, self._config.num_attention_heads
        site = dropout.next_site(getattr(self._config, architecture.attention_dropout))
        attended, x = self._attention(x, weights.query_key_value, slots, heads, site, self._kernels)
        mask = self._mask(architecture.attention_output_dropout, x, slots, dropout)
        return self._join(attended, weights.attention_output, mask, x, weights.attention_norm)

    def _feed_forward(self, x: tf.Tensor, weights: _Layer, slots: Slots, dropout: Dropout) -> tf.Tensor:
        if self._folds_gelu:
            gelu = portable_gelu if self._kernels.portable else fusable_gelu
            expanded = gelu(self._kernels.dense(x, weights.expand))
        else:
            expanded = self._kernels.dense_and_activate(x, weights.expand, self._activation)
        mask = self._mask(self._architecture.hidden_dropout, x, slots, dropout)
        return self._join(expanded, weights.contract, mask, x, weights.output_norm)

    def _join(self, branch: tf.Tensor, dense: Pair, mask: Mask, residual: tf.Tensor, norm: Pair) -> tf.Tensor:
        kernels, (kernel, bias) = self._kernels, dense
        return kernels.add_and_normalize(kernels.matmul(branch, kernel), bias, mask, residual, norm, self._epsilon)

    def _mask(self, rate_field: str | None, like: tf.Tensor, slots: Slots, dropout: Dropout) -> Mask:
        if not (rate_field and (site := dropout.next_site(getattr(self._config, rate_field)))):
            return None
        features = like.shape[-1]
        starts = by_column(slots.positions) * features
        return lambda keys: site.rows(keys, starts, features), by_column(slots.own_keys)

    def _layer(self, name: str) -> _Layer:
        architecture = self._architecture
        query, key, value = (self._pair(f"{name}.{part}") for part in architecture.query_key_value)
        # Scaling the query's weights costs less than scaling every score.
        scale = (query[0].shape[-1] // self._config.num_attention_heads) ** -0.5
        others = (self._pair(f"{name}.{getattr(architecture, part)}") for part in _Layer._fields[1:])
        return _Layer([(query[0] * scale, query[1] * scale), key, value], *others)

    def _pair(self, name: str) -> Pair:
        weight, bias = (tf.convert_to_tensor(self._weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        return weight, bias


ARCHITECTURE = Bert
