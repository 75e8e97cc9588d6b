"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, in which some layers may have a sliding window."""

from squad_job.model.architectures.llama import Llama


class Qwen2(Llama):
    pytorch_class = "Qwen2ForCausalLM"

    @property
    def biased(self) -> tuple[str, ...]:
        return "q_proj", "k_proj", "v_proj"

    def _sliding_windows(self) -> list[int | None]:
        windows = {"full_attention": None, "sliding_attention": self.config.sliding_window}
        if set(self.config.layer_types) - set(windows):
            self.refuse("layer_types", f"Choose a model that has only {' and '.join(windows)}.")
        return [windows[kind] for kind in self.config.layer_types]


ARCHITECTURE = Qwen2
