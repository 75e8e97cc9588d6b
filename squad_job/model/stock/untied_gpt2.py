"""A GPT-2 with an output layer of its own, which the stock TensorFlow class lacks."""

from typing import Any

import tensorflow as tf
import transformers
from transformers.modeling_tf_outputs import TFCausalLMOutputWithPast
from transformers.modeling_tf_utils import keras, unpack_inputs


class TFGPT2LMHeadModel(transformers.TFGPT2LMHeadModel):
    """GPT-2 with a separate `lm_head`. It keeps the stock name, as an export names PyTorch's class after it."""

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__(config, **options)
        self.lm_head = keras.layers.Dense(config.vocab_size, use_bias=False, name="lm_head")

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            super().build(input_shape)
            with tf.name_scope(self.lm_head.name):
                self.lm_head.build([None, None, self.config.n_embd])

    @unpack_inputs
    def call(
        self,
        input_ids: Any = None,
        past_key_values: Any = None,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        position_ids: Any = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        labels: Any = None,
        training: bool = False,
    ) -> Any:
        inputs = (input_ids, past_key_values, attention_mask, token_type_ids, position_ids)
        wanted = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        inner = self.transformer(*inputs, use_cache=use_cache, return_dict=True, training=training, **wanted)
        logits = self.lm_head(inner.last_hidden_state)
        loss = None if labels is None else self.hf_compute_loss(labels[:, 1:], logits[:, :-1])
        outputs = TFCausalLMOutputWithPast(loss, logits, inner.past_key_values, inner.hidden_states, inner.attentions)
        return outputs if return_dict else outputs.to_tuple()
