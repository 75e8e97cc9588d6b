"""Fine-tunes with the command and with PyTorch, on the same batches with dropout off, and compares the losses.

Fine-tuning magnifies rounding. To show by how much, PyTorch runs twice: on one window at a time, and on padded batches.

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

from benchmarks.speed.workload import padded_inputs, prepare_windows
from squad_job.config import Config
from squad_job.data.order import Stream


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


def pytorch_losses(config: Config, *, padded: bool) -> list[float]:
    model = AutoModelForQuestionAnswering.from_pretrained(config.model_name_or_path).eval()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    windows, size, losses = prepare_windows(config)[1], config.per_gpu_batch_size, []
    steps, warmup = config.total_steps, config.warmup_steps
    for update in range(steps):
        losses.append(0.0)
        batch = Stream.of(windows, config.seed).update(update, size)
        for chosen in [batch] if padded else batch[:, None]:
            inputs = padded_inputs(windows, chosen, windows.lengths[chosen].max())
            if not getattr(model.config, "type_vocab_size", 0):
                del inputs["token_type_ids"]
            tensors = {name: torch.tensor(value).long() for name, value in inputs.items()}
            outputs, loss = model(**tensors), 0.0
            for end in ("start", "end"):  # The model's own loss would count the padding.
                logits = outputs[f"{end}_logits"].masked_fill(tensors["attention_mask"] == 0, -1e9)
                labels = torch.tensor(windows.rows[end][chosen].copy()).long()
                loss += torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / (2 * size)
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
        ours = our_losses(settings, folder)
        theirs, padded = (pytorch_losses(Config(**settings), padded=each) for each in (False, True))

    print("| Step | squad_job | PyTorch | PyTorch, padded |\n|---|---|---|---|")
    for step, losses in enumerate(zip(ours, theirs, padded, strict=True), 1):
        print(f"| {step} |", *(f"{loss:.5f} |" for loss in losses))
    for name, losses in (("squad_job", ours), ("PyTorch, padded", padded)):
        gaps = np.abs(np.subtract(losses, theirs))
        print(f"\n{name} differs from PyTorch by {gaps.mean():.1e} on average, and by {gaps.max():.1e} at most.")


if __name__ == "__main__":
    main()
