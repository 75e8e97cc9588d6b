"""Runs T5 and GPT-2 as generators, through transformers' own layers.

Only the output layer is ours: the stock one gives logits for every position, and copies the embeddings for each row.
"""

from abc import abstractmethod
from typing import Any

import tensorflow as tf

from squad_job.data.prompts import PADDING, PromptBatch
from squad_job.model.generator import GRID, ROWS, Generator, State
from squad_job.model.kernels.dropout import Dropout
from squad_job.model.kernels.operands import DTYPES, product
from squad_job.model.kernels.positions import MASKED
from squad_job.model.model_types import DECODERS
from squad_job.model.stock.forward import layers_replaced, row_dropout
from squad_job.model.weights import Model


class _StockGenerator(Generator):
    batch_spec = PromptBatch(GRID, GRID, ROWS, GRID)

    def __init__(self, model: Any, dtype: tf.DType) -> None:
        self._model, self._dtype = model, dtype

    def target_logits(self, batch: PromptBatch, dropout: Dropout) -> tuple[tf.Tensor, tf.Tensor]:
        drop = row_dropout(dropout, left_padding=tf.argmax(batch.mask, 1, tf.int32))
        with layers_replaced(self._model, self._dtype, drop):
            hidden = self._hidden_before_targets(batch)
        with tf.device("/CPU:0"):  # Their number is a shape, which the host would have to wait for a GPU to send back.
            places = tf.where(batch.targets != PADDING)
        return self._logits(tf.gather_nd(hidden, places)), tf.gather_nd(batch.targets, places)

    @abstractmethod
    def _hidden_before_targets(self, batch: PromptBatch) -> tf.Tensor:
        """Returns the hidden states [rows, target width, hidden] from which the targets are predicted."""

    @abstractmethod
    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Applies the output layer."""


class _T5(_StockGenerator):
    def __init__(self, model: Any, dtype: tf.DType) -> None:
        super().__init__(model, dtype)
        config = model.config
        cached = tf.TensorSpec([None, config.num_heads, None, config.d_kv])
        encoded = tf.TensorSpec([None, None, config.d_model])
        self.state_spec = (encoded, GRID, ((cached,) * 4,) * config.num_decoder_layers)

    def _hidden_before_targets(self, batch: PromptBatch) -> tf.Tensor:
        inputs = tf.concat([self._start_tokens(batch.ids), tf.maximum(batch.targets[:, :-1], 0)], 1)
        return self._decode(inputs, self._encode(batch.ids, batch.mask), batch.mask, use_cache=False).last_hidden_state

    def begin(self, batch: PromptBatch) -> tuple[tf.Tensor, State]:
        with layers_replaced(self._model, self._dtype):
            encoded = self._encode(batch.ids, batch.mask)
            outputs = self._decode(self._start_tokens(batch.ids), encoded, batch.mask, use_cache=True)
        past = tuple(map(tuple, outputs.past_key_values))
        return self._logits(outputs.last_hidden_state[:, -1]), (encoded, batch.mask, past)

    def advance(self, tokens: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        """Runs block by block. The whole decoder slices its position bias by an XLA op that compiles per length."""
        (encoded, mask, past), decoder, ids = state, self._model.decoder, tokens[:, None]
        length = tf.shape(past[0][0])[2] + 1
        context = {
            "position_bias": decoder.block[0].layer[0].SelfAttention.compute_bias(length, length)[:, :, -1:],
            "encoder_hidden_states": encoded,
            "encoder_decoder_position_bias": MASKED * tf.cast(1 - mask, tf.float32)[:, None, None],
        }
        hidden, present = decoder.embed_tokens(ids), []
        with layers_replaced(self._model, self._dtype):
            for block, block_past in zip(decoder.block, past, strict=True):
                hidden, cached, *_ = block(hidden, past_key_value=block_past, use_cache=True, **context)
                present.append(tuple(cached))
        return self._logits(decoder.final_layer_norm(hidden)[:, -1]), (encoded, mask, tuple(present))

    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        model = self._model
        if not model.config.tie_word_embeddings:
            return product(hidden, model.lm_head.kernel, self._dtype)
        return product(hidden * model.model_dim**-0.5, model.shared.embeddings, self._dtype, transpose_b=True)

    def _start_tokens(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.fill([tf.shape(ids)[0], 1], getattr(self._model.config, "decoder_start_token_id", None) or 0)

    def _encode(self, ids: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        return self._model.encoder(ids, attention_mask=mask, return_dict=True).last_hidden_state

    def _decode(self, tokens: tf.Tensor, encoded: tf.Tensor, mask: tf.Tensor, **options: Any) -> Any:
        return self._model.decoder(
            tokens, encoder_hidden_states=encoded, encoder_attention_mask=mask, return_dict=True, **options
        )


class _GPT2(_StockGenerator):
    def __init__(self, model: Any, dtype: tf.DType) -> None:
        super().__init__(model, dtype)
        config = model.config
        cached = tf.TensorSpec([2, None, config.n_head, None, config.n_embd // config.n_head])
        self.state_spec = (GRID, (cached,) * config.n_layer)

    def _hidden_before_targets(self, batch: PromptBatch) -> tf.Tensor:
        targets = batch.targets[:, :-1]
        ids = tf.concat([batch.ids, tf.maximum(targets, 0)], 1)
        mask = tf.concat([batch.mask, tf.cast(targets != PADDING, tf.int32)], 1)
        return self._run(ids, mask, use_cache=False).last_hidden_state[:, tf.shape(batch.ids)[1] - 1 :]

    def begin(self, batch: PromptBatch) -> tuple[tf.Tensor, State]:
        return self._next_logits(batch.ids, batch.mask, None)

    def advance(self, tokens: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        (mask, past), ids = state, tokens[:, None]
        return self._next_logits(ids, tf.concat([mask, tf.ones_like(ids)], 1), past)

    def _next_logits(self, ids: tf.Tensor, mask: tf.Tensor, past: Any) -> tuple[tf.Tensor, State]:
        with layers_replaced(self._model, self._dtype):
            outputs = self._run(ids, mask, use_cache=True, past_key_values=past)
        return self._logits(outputs.last_hidden_state[:, -1]), (mask, tuple(outputs.past_key_values))

    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        if lm_head := getattr(self._model, "lm_head", None):
            return product(hidden, lm_head.kernel, self._dtype)
        return product(hidden, self._model.transformer.wte.embeddings, self._dtype, transpose_b=True)

    def _run(self, ids: tf.Tensor, mask: tf.Tensor, **options: Any) -> Any:
        """Runs the transformer with position ids that skip the padding."""
        positions = (tf.cumsum(mask, 1, exclusive=True) * mask)[:, -tf.shape(ids)[1] :]
        return self._model.transformer(ids, attention_mask=mask, position_ids=positions, return_dict=True, **options)


def stock_generator(model: Model, precision: str) -> Generator:
    return (_GPT2 if model.config.model_type in DECODERS else _T5)(model.stock, DTYPES[precision])
