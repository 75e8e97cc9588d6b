"""An architecture that shares no code with BERT and has no TensorFlow class: ModernBERT, written plainly.

It shows that one file is enough. It is slow, has no dropout and takes only the usual options, so it is not shipped.
"""

from functools import partial

import tensorflow as tf

from squad_job.model.architectures.base import Architecture, dense, norm, table


class PlainModernBert(Architecture):
    prefix, pytorch_class, head = "model", "ModernBertForQuestionAnswering", ("head", "classifier")

    def declare_weights(self):
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        product, scale = partial(dense, bias=False), partial(norm, size=hidden, bias=False)
        weights = table("embeddings.tok_embeddings", self.config.vocab_size, hidden) | scale("embeddings.norm")
        for number in range(self.config.num_hidden_layers):
            layer = f"layers.{number}"
            weights |= (scale(f"{layer}.attn_norm") if number else {}) | scale(f"{layer}.mlp_norm")
            weights |= product(f"{layer}.attn.Wqkv", hidden, 3 * hidden) | product(f"{layer}.attn.Wo", hidden, hidden)
            weights |= product(f"{layer}.mlp.Wi", hidden, 2 * inner) | product(f"{layer}.mlp.Wo", inner, hidden)
        weights |= scale("final_norm") | product("head.dense", hidden, hidden) | scale("head.norm")
        return weights | dense("classifier", hidden, 2)

    def encoder(self, weights, execution, *, gradients):
        config = self.config
        hidden, heads = config.hidden_size, config.num_attention_heads
        depth = hidden // heads

        def multiplied(x, name):
            return tf.cast(execution.kernels.matmul(x, weights[f"{name}.weight"]), tf.float32)

        def normalized(x, name):
            mean, variance = tf.nn.moments(x, -1, keepdims=True)
            return (x - mean) * tf.math.rsqrt(variance + config.norm_eps) * weights[f"{name}.weight"]

        def attended(x, layer, batch, is_global):
            theta = config.global_rope_theta if is_global else config.local_rope_theta
            angles = tf.cast(batch.positions, tf.float32)[..., None, None] / theta ** (tf.range(0.0, depth, 2) / depth)

            def rotated(x):
                first, second = tf.split(x, 2, -1)
                cos, sin = tf.cos(angles), tf.sin(angles)
                return tf.concat([first * cos - second * sin, second * cos + first * sin], -1)

            shape = tf.concat([tf.shape(batch.ids), [3, heads, depth]], 0)
            query, key, value = tf.unstack(tf.reshape(multiplied(x, f"{layer}.attn.Wqkv"), shape), 3, axis=2)
            is_near = tf.abs(batch.positions[:, :, None] - batch.positions[:, None]) <= config.local_attention // 2
            may_see = (batch.segments[:, :, None] == batch.segments[:, None]) & (is_near | is_global)
            scores = tf.einsum("rqhd,rkhd->rhqk", rotated(query), rotated(key)) * depth**-0.5
            mixed = tf.einsum("rhqk,rkhd->rqhd", tf.nn.softmax(tf.where(may_see[:, None], scores, -1e9)), value)
            return multiplied(tf.reshape(mixed, [-1, hidden]), f"{layer}.attn.Wo")

        def forward(batch, dropout):
            x = tf.gather(weights["embeddings.tok_embeddings.weight"], tf.reshape(batch.ids, [-1]))
            x = normalized(x, "embeddings.norm")
            for number in range(config.num_hidden_layers):
                layer, is_global = f"layers.{number}", number % config.global_attn_every_n_layers == 0
                x += attended(normalized(x, f"{layer}.attn_norm") if number else x, layer, batch, is_global)
                inputs, gate = tf.split(multiplied(normalized(x, f"{layer}.mlp_norm"), f"{layer}.mlp.Wi"), 2, -1)
                x += multiplied(tf.nn.gelu(inputs) * gate, f"{layer}.mlp.Wo")
            x = normalized(tf.nn.gelu(multiplied(normalized(x, "final_norm"), "head.dense")), "head.norm")
            return tf.matmul(x, weights["classifier.weight"]) + weights["classifier.bias"]

        return forward


ARCHITECTURE = PlainModernBert
