"""Mistral: Llama with no biases, in which every layer may have a sliding window."""

from squad_job.model.architectures.llama import Llama


class Mistral(Llama):
    pytorch_class = "MistralForCausalLM"
    biased = ()

    def _sliding_windows(self) -> list[int | None]:
        self.require("layer_types", [None])
        return [self.config.sliding_window] * len(self.layers)


ARCHITECTURE = Mistral
