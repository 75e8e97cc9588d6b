"""Fine-tunes with the command and with PyTorch, from the same start, on the same batches, with dropout off.

It compares the losses, and the scores of the two models. Adapters are peft's. Fine-tuning magnifies rounding, and to
show by how much, `--twice` has PyTorch run again, on padded batches in place of single windows. With
`--with_dropout`, each side draws its own masks, so only the trends and the scores compare.

python -m benchmarks.loss_curve train-v1.1.json dev-v1.1.json [--model MODEL] [--lora_rank 8]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from benchmarks.speed.pytorch_decoder import answers_loss
from benchmarks.speed.workload import padded_inputs
from benchmarks.tables import OURS, table
from squad_job.config import Config
from squad_job.data.order import Stream
from squad_job.data.selection import select_examples
from squad_job.distributed import joining
from squad_job.model.source import open_source
from squad_job.resolving import with_model_defaults
from squad_job.tasks.base import Task, task_class_of


def command(name: str, settings: dict[str, Any]) -> dict[str, float]:
    words = [f"--{flag}={value}" for flag, value in settings.items()]
    return json.loads(subprocess.check_output([sys.executable, "-m", "squad_job", name, *words]))


def span_loss(model: Any, windows: Any, chosen: np.ndarray) -> torch.Tensor:
    """The model's own loss would count the padding."""
    inputs = padded_inputs(windows, chosen, windows.lengths[chosen].max())
    if not getattr(model.config, "type_vocab_size", 0):
        del inputs["token_type_ids"]
    tensors = {name: torch.tensor(value).long() for name, value in inputs.items()}
    outputs, loss = (model.base_model if isinstance(model, PeftModel) else model)(**tensors), 0.0
    for end in ("start", "end"):
        logits = outputs[f"{end}_logits"].masked_fill(tensors["attention_mask"] == 0, -1e9)
        loss += torch.nn.functional.cross_entropy(logits, torch.tensor(windows.rows[end][chosen].copy()).long()) / 2
    return loss


def token_loss(model: Any, windows: Any, chosen: np.ndarray) -> torch.Tensor:
    return answers_loss(model, list(map(windows.prompt_and_target, chosen)))


def starting_model(config: Config, task: Task, first_checkpoint: Path) -> Any:
    """peft makes PiSSA's start itself. LoRA's is random, so that is ours after a first update with the rate 0."""
    model = getattr(transformers, task.auto_class).from_pretrained(config.model_name_or_path, dtype=torch.float32)
    if config.lora_init == "pissa":
        ours = LoraConfig.from_pretrained(first_checkpoint)
        sizes = {"r": config.lora_rank, "lora_alpha": config.lora_rank, "target_modules": ours.target_modules}
        return get_peft_model(model, LoraConfig(task_type=ours.task_type, init_lora_weights="pissa", **sizes))
    return PeftModel.from_pretrained(model, first_checkpoint, is_trainable=True) if config.lora_rank else model


def pytorch_losses(model: Any, config: Config, task: Task, windows: Any, at_once: int) -> list[float]:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], weight_decay=0)
    loss_of = span_loss if task.name == "extractive" else token_loss
    steps, warmup, size, losses = config.total_steps, config.warmup_steps, config.per_gpu_batch_size, []
    for update in range(steps):
        losses.append(0.0)
        batch = Stream.of(windows, config.seed).update(update, size)
        for chosen in np.split(batch, size // at_once):
            loss = loss_of(model, windows, chosen) * (windows.loss_terms(chosen) / windows.loss_terms(batch))
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        share = update / warmup if update < warmup else (steps - update) / (steps - warmup)
        # Keras adds its epsilon before it corrects the second moment's bias, and PyTorch afterwards.
        epsilon = config.adam_epsilon / (1 - config.adam_beta2 ** (update + 1)) ** 0.5
        optimizer.param_groups[0] |= {"lr": config.learning_rate * share, "eps": epsilon}
        optimizer.step()
        optimizer.zero_grad()
    return losses


def compare(settings: dict[str, Any], folder: Path, *, twice: bool) -> None:
    config = Config(**settings)
    joining.start()
    source = open_source(config)
    task = task_class_of(source)(source, with_model_defaults(config, source))
    torch.manual_seed(0)  # Both start from the head that PyTorch draws.
    start = getattr(transformers, task.auto_class).from_pretrained(source.name, dtype="auto")
    for part in (start, source.tokenizer):
        part.save_pretrained(folder / "start")
    settings = settings | {"model_name_or_path": folder / "start", "fsx_prefix": folder, "run_name": "run"}
    settings["max_seq_length"] = int(task.settings.max_seq_length)  # so that the job keeps to the windows below
    config = Config(**settings)

    def evaluated(model: Path) -> dict[str, float]:
        kept = {name: settings[name] for name in ("validation_file", "max_eval_samples", "fsx_prefix")}
        return command("evaluate", kept | {"model": model})

    scores = {"Before fine-tuning": evaluated(folder / "start")} if task.name == "generative" else {}
    places = {"checkpoint_dir": folder, "logging_dir": folder / "logs", "logging_steps": 1, "save_total_limit": 0}
    scores[OURS] = command("train", settings | places | {"checkpoint_frequency": int(bool(config.lora_rank))})
    lines = map(json.loads, (folder / "logs/metrics.jsonl").read_text().splitlines())
    losses = {OURS: [line["train_loss"] for line in lines if "train_loss" in line]}

    windows = task.training_windowing.make(select_examples(config, training=True, labels=task.labels).train)
    for name, at_once in [("PyTorch", 1), ("PyTorch, padded", config.per_gpu_batch_size)][: 1 + twice]:
        model = starting_model(config, task, folder / "run-step1.ckpt").train(config.dropout is None)
        losses[name] = pytorch_losses(model, config, task, windows, at_once)
        for part in (model.merge_and_unload() if config.lora_rank else model, source.tokenizer):
            part.save_pretrained(folder / name)
        scores[name] = evaluated(folder / name)

    by_step = enumerate(zip(*losses.values(), strict=True), 1)
    table("Losses", ["Step", *losses], [[str(step), *(f"{loss:.5f}" for loss in own)] for step, own in by_step])
    gaps = {name: np.abs(np.subtract(own, losses["PyTorch"])) for name, own in losses.items() if name != "PyTorch"}
    rows = [[name, f"{own.mean():.1e}", f"{own.max():.1e}"] for name, own in gaps.items()]
    table("Differences from PyTorch's loss", ["Run", "Mean", "Largest"], rows)
    rows = [[name, f"{own['exact']:.1f}", f"{own['f1']:.1f}"] for name, own in scores.items()]
    table("Scores", ["Model", "EM", "F1"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loss_curve", description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("validation_file")
    parser.add_argument("--model", dest="model_name_or_path", default="answerdotai/ModernBERT-base")
    parser.add_argument("--total_steps", type=int, default=30)
    parser.add_argument("--batch_size", dest="per_gpu_batch_size", type=int, default=4)
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--max_eval_samples", type=int, default=8)
    parser.add_argument("--lora_rank", type=int)
    parser.add_argument("--lora_targets")
    parser.add_argument("--lora_init")
    parser.add_argument("--twice", action="store_true")
    parser.add_argument("--with_dropout", action="store_true")
    settings = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    twice = settings.pop("twice")
    settings |= {} if settings.pop("with_dropout") else {"dropout": 0}
    settings |= {"precision": "fp32", "warmup_steps": max(settings["total_steps"] // 10, 1)}
    with tempfile.TemporaryDirectory() as folder:
        compare(settings, Path(folder), twice=twice)


if __name__ == "__main__":
    main()
