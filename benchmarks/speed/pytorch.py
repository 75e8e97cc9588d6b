"""PyTorch transformers, with fused attention and fused AdamW."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from benchmarks.speed.workload import Turn, padded_inputs, window_cache
from squad_job.config import Config
from squad_job.data.examples import Example, Span
from squad_job.evaluation.scoring import Rules, score

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class OnPyTorch:
    def gpu_peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0

    def device(self) -> str:
        return DEVICE


class Stepper:
    """Takes one step on a loss, with the job's clipping."""

    def __init__(self, model: torch.nn.Module, precision: str) -> None:
        self._learning, self._precision = [each for each in model.parameters() if each.requires_grad], precision
        self._optimizer = torch.optim.AdamW(self._learning, lr=3e-5, weight_decay=0, fused=True)
        self._scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "fp16")

    def __call__(self, compute_loss: Callable[[], torch.Tensor]) -> float:
        with torch.autocast(DEVICE, DTYPES[self._precision], enabled=self._precision != "fp32"):
            loss = compute_loss()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._learning, 1.0, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss.item()


class Training(OnPyTorch):
    def __init__(
        self,
        config: Config,
        key: str,
        *,
        grouped: bool,
        compiled: bool = False,
        by_layer: bool = False,
        attention: str = "sdpa",
    ) -> None:
        self._windows, self._grouped = window_cache(config).open(key), grouped
        model = AutoModelForQuestionAnswering.from_pretrained(config.model_name_or_path, attn_implementation=attention)
        model = model.to(DEVICE).train()
        self._takes_types = bool(getattr(model.config, "type_vocab_size", 0))
        self._step = Stepper(model, config.precision)
        self._model = torch.compile(model, dynamic=True) if compiled else model
        self._by_layer = by_layer
        if by_layer:
            for layer in next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList)):
                layer.compile(dynamic=True)

    def warm_up(self, turns: list[Turn]) -> None:
        for turn in turns if self._by_layer else turns[:1]:  # Some new shapes make it compile again.
            self.train(turn)

    def train(self, turn: Turn) -> None:
        for chosen in turn.grouped if self._grouped else turn.shuffled:
            self._train_on(chosen)

    def _train_on(self, chosen: np.ndarray) -> float:
        rows, width = self._windows.rows[chosen], self._windows.lengths[chosen].max()
        inputs = padded_inputs(self._windows, chosen, width)
        if not self._takes_types:
            del inputs["token_type_ids"]
        inputs |= {"start_positions": rows["start"].copy(), "end_positions": rows["end"].copy()}
        tensors = {name: torch.tensor(value, device=DEVICE).long() for name, value in inputs.items()}
        return self._step(lambda: self._model(**tensors).loss)


class Evaluation(OnPyTorch):
    """Reads a SQuAD v1.1 file, sorts all its windows by length, and keeps each question's best span."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._model = AutoModelForQuestionAnswering.from_pretrained(config.model_name_or_path).to(DEVICE).eval()
        self._tokenizer = AutoTokenizer.from_pretrained(config.model_name_or_path)

    def score(self, file: str) -> float:
        config = self._config
        examples = [
            Example(qa["id"], qa["question"], part["context"], tuple(Span(a["text"], None) for a in qa["answers"]))
            for article in json.loads(Path(file).read_bytes())["data"]
            for part in article["paragraphs"]
            for qa in part["qas"]
        ]
        windows = self._tokenizer(
            [example.question.strip() for example in examples],
            [example.context for example in examples],
            truncation="only_second",
            max_length=config.max_seq_length,
            stride=config.doc_stride,
            return_overflowing_tokens=True,
        )
        best: dict[str, tuple[float, str]] = {}
        for index, logits in self._logits(windows).items():
            example = examples[windows["overflow_to_sample_mapping"][index]]
            strength, start, end = self._best_span(windows.encodings[index], logits)
            best[example.id] = max(best.get(example.id, (-np.inf, "")), (strength, example.context[start:end]))
        return score(examples, {id_: text for id_, (_, text) in best.items()}, Rules(version_2=False))["f1"]

    def _logits(self, windows: Any) -> dict[int, np.ndarray]:
        order, size = np.argsort([-len(ids) for ids in windows["input_ids"]]), self._config.per_device_eval_batch_size
        names, logits = self._tokenizer.model_input_names, {}
        for chosen in np.split(order, range(size, len(order), size)):
            inputs = self._tokenizer.pad({n: [windows[n][i] for i in chosen] for n in names}, return_tensors="pt")
            with torch.inference_mode():
                outputs = self._model(**inputs.to(DEVICE))
            logits |= zip(chosen, torch.stack([outputs.start_logits, outputs.end_logits], 1).cpu().numpy(), strict=True)
        return logits

    def _best_span(self, encoding: Any, logits: np.ndarray) -> tuple[float, int, int]:
        context = np.flatnonzero([part == 1 for part in encoding.sequence_ids])
        starts, ends = (context[np.argsort(-row[context])[: self._config.n_best_size]] for row in logits)
        gaps = ends - starts[:, None]
        allowed = (gaps >= 0) & (gaps < self._config.max_answer_length)
        sums = np.where(allowed, logits[0, starts, None] + logits[1, ends], -np.inf)
        first, last = np.unravel_index(sums.argmax(), sums.shape)
        offsets = encoding.offsets
        return sums.max(), offsets[starts[first]][0], offsets[ends[last]][1]
