"""Fine-tunes with the command and with PyTorch, on the same batches with dropout off, and compares the losses.

python -m benchmarks.loss_curve train-v1.1.json [--model answerdotai/ModernBERT-base]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from benchmarks.speed.workload import prepare_windows
from squad_job.config import Config
from squad_job.data.order import update_windows

LIMIT = 0.01  # on any step's loss


def our_losses(settings: dict, folder: Path) -> list[float]:
    places = {
        "output_dir": folder / "out",
        "logging_dir": folder / "logs",
        "logging_steps": 1,
        "checkpoint_frequency": 0,
    }
    words = [f"--{name}={value}" for name, value in (settings | places).items()]
    subprocess.run([sys.executable, "-m", "squad_job", *words], check=True, stdout=sys.stderr)
    lines = map(json.loads, (folder / "logs/metrics.jsonl").read_text().splitlines())
    return [line["train_loss"] for line in lines if "train_loss" in line]


def pytorch_losses(config: Config) -> list[float]:
    """One window at a time, so with no padding."""
    model = AutoModelForQuestionAnswering.from_pretrained(config.model_name_or_path).eval()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    windows, size, losses = prepare_windows(config)[1], config.per_gpu_batch_size, []
    steps, warmup = config.total_steps, config.warmup_steps
    for update in range(steps):
        losses.append(0.0)
        for index in update_windows(update, global_batch=size, window_count=len(windows), seed=config.seed):
            ids, types = (torch.tensor(row).long()[None] for row in windows.ids_and_types(index))
            inputs = {f"{end}_positions": torch.tensor([int(windows.rows[end][index])]) for end in ("start", "end")}
            inputs |= {"token_type_ids": types} if getattr(model.config, "type_vocab_size", 0) else {}
            loss = model(ids, **inputs).loss / size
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


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loss_curve", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--total_steps", type=int, default=30)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.manual_seed(0)  # Both start from the head that PyTorch draws.
        for kind in (AutoModelForQuestionAnswering, AutoTokenizer):
            kind.from_pretrained(flags.model).save_pretrained(folder / "start")
        settings = {"model_name_or_path": str(folder / "start"), "fsx_prefix": name, "dropout": 0, "precision": "fp32"}
        settings |= {"train_file": flags.file, "validation_file": flags.file, "max_eval_samples": 8}
        settings |= {"total_steps": flags.total_steps, "warmup_steps": max(flags.total_steps // 10, 1)}
        settings |= {"per_gpu_batch_size": flags.batch_size, "learning_rate": flags.learning_rate}
        ours, theirs = our_losses(settings, folder), pytorch_losses(Config(**settings))

    print("| Step | squad_job | PyTorch |\n|---|---|---|")
    for step, (one, other) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"| {step} | {one:.5f} | {other:.5f} |")
    gap = np.abs(np.subtract(ours, theirs)).max()
    print(f"\nThe largest difference is {gap:.1e}.")
    sys.exit(int(not gap < LIMIT))


if __name__ == "__main__":
    main()
