"""One forward pass over [slots, hidden] for every family, reading the transformers model's own variables."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from squad_job.data.batches import Batch
from squad_job.model import kernels
from squad_job.model.dropout import Dropout
from squad_job.model.families import FAMILIES, first_position
from squad_job.model.weights import named_weights


class UnpaddedEncoder:
    def __init__(self, model: Any, attention: Callable[..., tf.Tensor], dtype: tf.DType, *, gradients: bool) -> None:
        self._config = model.config
        self._family = FAMILIES[model.config.model_type]
        self._weights = {weight.short_name: weight.variable for weight in named_weights(model)}
        self._attention = attention
        self._dtype = dtype
        self._activation = kernels.activation(getattr(model.config, self._family.activation), gradients=gradients)

    def __call__(self, batch: Batch, dropout: Dropout) -> tf.Tensor:  # [slots, 2]
        x = self._embed(batch, dropout)
        for layer in self._family.layers(self._config):
            x = self._attend(layer, x, batch, dropout)
            x = self._feed_forward(layer, x, dropout)
        if self._family.head_dropout:
            x = dropout(x, self._rate(self._family.head_dropout))
        return self._dense("qa_outputs", x, tf.float32)

    def _embed(self, batch: Batch, dropout: Dropout) -> tf.Tensor:
        lookups = {
            "embeddings.word_embeddings.weight": batch.ids,
            "embeddings.position_embeddings.weight": batch.positions + first_position(self._config),
            "embeddings.token_type_embeddings.weight": batch.types,
        }
        rows = [tf.gather(self._weights[n], tf.reshape(ids, [-1])) for n, ids in lookups.items() if n in self._weights]
        x = dropout(self._norm("embeddings.LayerNorm", tf.add_n(rows)), self._rate(self._family.hidden_dropout))
        projection = self._family.embedding_projection
        return self._dense(projection, x) if projection and f"{projection}.weight" in self._weights else x

    def _attend(self, layer: str, x: tf.Tensor, batch: Batch, dropout: Dropout) -> tf.Tensor:
        family, heads = self._family, self._config.num_attention_heads

        def fused(kind: str) -> tf.Tensor:
            query, key, value = (self._weights[f"{layer}.{name}.{kind}"] for name in family.query_key_value)
            # Scaling the query's weights costs less than scaling every score.
            return tf.concat([query * (query.shape[-1] // heads) ** -0.5, key, value], -1)

        qkv = kernels.dense(x, fused("weight"), fused("bias"), self._dtype)
        site = dropout.next_site(self._rate(family.attention_dropout))
        attended = self._dense(
            f"{layer}.{family.attention_output}", self._attention(qkv, batch, heads, site, self._dtype)
        )
        if family.attention_output_dropout:
            attended = dropout(attended, self._rate(family.attention_output_dropout))
        return self._norm(f"{layer}.{family.attention_norm}", attended + x)

    def _feed_forward(self, layer: str, x: tf.Tensor, dropout: Dropout) -> tf.Tensor:
        family = self._family
        expanded = self._activation(self._dense(f"{layer}.{family.expand}", x))
        output = dropout(self._dense(f"{layer}.{family.contract}", expanded), self._rate(family.hidden_dropout))
        return self._norm(f"{layer}.{family.output_norm}", output + x)

    def _dense(self, name: str, x: tf.Tensor, dtype: tf.DType | None = None) -> tf.Tensor:
        return kernels.dense(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"], dtype or self._dtype)

    def _norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
        epsilon = getattr(self._config, "layer_norm_eps", 1e-12)  # DistilBERT's is fixed.
        return kernels.layer_norm(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"], epsilon)

    def _rate(self, field: str) -> float:
        return getattr(self._config, field)
