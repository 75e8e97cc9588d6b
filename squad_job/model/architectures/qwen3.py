"""Qwen3: Qwen2 with a norm on each head's queries and keys, in place of their biases."""

from squad_job.model.architectures.qwen2 import Qwen2


class Qwen3(Qwen2):
    pytorch_class = "Qwen3ForCausalLM"
    has_qk_norm = True

    @property
    def biased(self) -> tuple[str, ...]:
        return ("q_proj", "k_proj", "v_proj", "o_proj") * self.config.attention_bias


ARCHITECTURE = Qwen3
