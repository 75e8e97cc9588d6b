"""Trains with each method on the same windows, one run at a time, and prints a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

MINILM, TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"


def run(*words: object) -> tuple[dict, float]:
    """The command's result, and its peak memory in GB."""
    process = subprocess.Popen([sys.executable, "-m", "squad_job", *map(str, words)], stdout=subprocess.PIPE)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {words}")
    return json.loads(printed), usage.ru_maxrss * 1024 / 1e9


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("validation_file")
    parser.add_argument("--teacher", required=True, help="a fine-tuned MiniLM")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--questions", type=int, default=600)
    parser.add_argument("--fsx_prefix", type=Path, default=Path("runs"))
    flags = parser.parse_args()
    rows = {
        "Full fine-tuning": [MINILM, 2e-4],
        "LoRA": [MINILM, 3e-3, "--lora_rank", 8, "--lora_targets", "all"],
        "PiSSA": [MINILM, 1e-3, "--lora_rank", 8, "--lora_targets", "all", "--lora_init", "pissa"],
        "BAdam": [MINILM, 5e-4, "--badam_switch_steps", max(flags.steps // 6, 1)],
        "Tiny BERT": [TINY, 1e-3],
        "Tiny BERT, distilled": [TINY, 1e-3, "--teacher", flags.teacher],
    }
    scoring = ["--validation_file", flags.validation_file, "--max_eval_samples", flags.questions]
    scoring += ["--fsx_prefix", flags.fsx_prefix, "--disable_tqdm"]
    training = ["--train_file", flags.train_file, "--total_steps", flags.steps, "--batch_size", 16, "--restart"]
    folders = [flags.fsx_prefix / "methods" / str(number) for number in range(len(rows))]

    row("Method", "Rate", "F1", "Windows a second", "Peak memory", "Checkpoint")
    row(*["---"] * 6)
    for folder, (name, (model, rate, *own)) in zip(folders, rows.items(), strict=True):
        places = ["--output_dir", folder / "model", "--checkpoint_dir", folder, "--run_name", f"method{folder.name}"]
        scores, peak = run("--model", model, "--learning_rate", rate, *own, *training, *scoring, *places)
        speed = json.loads((folder / "model" / "train_results.json").read_text())["windows_per_second"]
        size = sum(path.stat().st_size for path in folder.glob(f"*-step{flags.steps}.ckpt/*")) / 1e6
        row(name, f"{rate:g}", f"{scores['f1']:.1f}", f"{speed:.1f}", f"{peak:.2f} GB", f"{size:.1f} MB")
    scores, peak = run("evaluate", "--ensemble", *(folder / "model" for folder in folders[:4]), *scoring)
    row("Ensemble of the first four", "", f"{scores['f1']:.1f}", "", f"{peak:.2f} GB", "")


if __name__ == "__main__":
    main()
