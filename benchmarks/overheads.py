"""What a run pays beside its arithmetic, in this checkout and in another: the host's share of a step, and
compiling. The two take turns on this machine.

    mkdir /tmp/earlier && git archive COMMIT | tar -x -C /tmp/earlier
    python -m benchmarks.overheads /tmp/earlier train-v1.1.json dev-v1.1.json
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.release import HERE
from squad_job.errors import count_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def train(checkout: Path, prefix: Path, flags: list, *, ranks: int = 1) -> dict:
    command = [sys.executable, "-m", "squad_job", *flags, "--fsx_prefix", prefix, "--output_dir", prefix / "out"]
    command += ["--run_name", "run", "--restart", "--disable_tqdm", "--precision", "fp32"]
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", ranks] if ranks > 1 else []
    logged = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "device_compilation_profiler=1"}
    options = {"cwd": checkout, "env": os.environ | logged | {"PYTHONPATH": str(checkout)}, "stderr": subprocess.STDOUT}
    finished = subprocess.run(list(map(str, launcher + command)), text=True, stdout=subprocess.PIPE, **options)
    if finished.returncode:
        sys.exit(finished.stdout)
    compilations = [
        int(time) / 1e6 for time in re.findall(r"Compiled \S+ .*?, compile time: (\d+) us", finished.stdout)
    ]
    results = json.loads((prefix / "out/train_results.json").read_text())
    return {"step": 1e3 * results["global_batch"] / results["windows_per_second"], "compiling": sum(compilations)}


def save_idle_model(folder: Path) -> Path:
    """BERT's twelve layers and all its variables, with next to no arithmetic."""
    from transformers import AutoTokenizer, BertConfig, BertForQuestionAnswering

    config = BertConfig(hidden_size=8, num_attention_heads=1, intermediate_size=8)
    BertForQuestionAnswering(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("other_checkout", "train_file", "validation_file"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--parts", nargs="+", choices=["step", "compiling"], default=["step", "compiling"])
    flags = parser.parse_args()
    checkouts, figures = (HERE, flags.other_checkout), defaultdict(list)
    squad = ["--train_file", flags.train_file, "--validation_file", flags.validation_file]

    with tempfile.TemporaryDirectory() as name:
        os.environ["USE_TF"] = "0"
        idle = ["--model", save_idle_model(Path(name, "model")), "--batching", "packed"]
        del os.environ["USE_TF"]
        short = ["--train_file", HERE / "tests/train.json", "--max_seq_length", 64, "--doc_stride", 16]
        runs = {f"A step on {count_of(n, 'rank')}, in ms": ("step", n, [*short, "--total_steps", 300]) for n in (1, 2)}
        runs["All compiling, in s"] = ("compiling", 1, [*squad, "--total_steps", 100, "--max_eval_samples", 1000])
        for title, (part, ranks, own) in runs.items():
            for checkout in checkouts if part in flags.parts else ():
                found = train(checkout, Path(tempfile.mkdtemp(dir=name)), idle + own, ranks=ranks)
                figures[title].append(found[part])

    print(f"| Figure | This checkout | {flags.other_checkout.name} | Ratio |\n|---|---|---|---|")
    for title, (ours, theirs) in figures.items():
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}× |")


if __name__ == "__main__":
    main()
