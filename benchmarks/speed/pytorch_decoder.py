"""A decoder in PyTorch transformers, held in the run's precision: LoRA by peft, and `generate`."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.pytorch import DEVICE, DTYPES, OnPyTorch, Stepper
from squad_job.config import Config

Pairs = list[tuple[np.ndarray, np.ndarray]]  # prompts, each with its target
_IGNORED = -100


def load(config: Config, attention: str = "sdpa") -> torch.nn.Module:
    options = {"dtype": DTYPES[config.precision], "attn_implementation": attention}
    return AutoModelForCausalLM.from_pretrained(config.model_name_or_path, **options).to(DEVICE)


def answers_loss(model: torch.nn.Module, pairs: Pairs, *, all_logits: bool = False) -> torch.Tensor:
    """Padding on the right needs no mask, and so gets the fastest attention."""
    ids = torch.zeros(len(pairs), max(len(prompt) + len(target) for prompt, target in pairs), dtype=torch.long)
    labels = torch.full_like(ids, _IGNORED)
    for row, (prompt, target) in enumerate(pairs):
        end = len(prompt) + len(target)
        ids[row, :end], labels[row, len(prompt) : end] = torch.tensor([*prompt, *target]), torch.tensor([*target])
    ids, labels = ids.to(DEVICE), labels.to(DEVICE)
    if all_logits:
        return model(input_ids=ids, labels=labels, use_cache=False).loss
    base, is_target = model.get_base_model(), labels[:, 1:] != _IGNORED
    hidden = base.model(input_ids=ids, use_cache=False).last_hidden_state[:, :-1][is_target]
    return torch.nn.functional.cross_entropy(base.lm_head(hidden).float(), labels[:, 1:][is_target])


class Training(OnPyTorch):
    def __init__(
        self, config: Config, *, all_logits: bool = False, attention: str = "sdpa", by_layer: bool = False
    ) -> None:
        adapters = LoraConfig(task_type="CAUSAL_LM", r=config.lora_rank, target_modules=["q_proj", "v_proj"])
        self._model, self._all_logits = get_peft_model(load(config, attention), adapters).train(), all_logits
        self._step = Stepper(self._model, config.precision)
        for layer in self._model.get_base_model().model.layers if by_layer else ():
            layer.compile(dynamic=True)

    def train(self, batches: list[Pairs]) -> None:
        for pairs in batches:
            self._step(lambda pairs=pairs: answers_loss(self._model, pairs, all_logits=self._all_logits))


class Writing(OnPyTorch):
    def __init__(self, config: Config) -> None:
        self._config, self._model = config, load(config).eval()
        self._tokenizer = AutoTokenizer.from_pretrained(config.model_name_or_path, padding_side="left")

    def write(self, prompts: list[str]) -> list[str]:
        """In batches of like length."""
        ids, texts = self._tokenizer(prompts, add_special_tokens=False).input_ids, {}
        order, size = np.argsort([-len(each) for each in ids]), self._config.per_device_eval_batch_size
        for chosen in np.split(order, range(size, len(order), size)):
            inputs = self._tokenizer.pad({"input_ids": [ids[n] for n in chosen]}, return_tensors="pt").to(DEVICE)
            with torch.inference_mode():
                written = self._model.generate(**inputs, max_new_tokens=self._config.max_new_tokens, do_sample=False)
            decoded = self._tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            texts |= zip(chosen, decoded, strict=True)
        return [texts[n].strip() for n in range(len(prompts))]
