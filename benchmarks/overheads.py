"""What a run pays beside its arithmetic, in this checkout and in another: the host's share of a step, compiling, and
the start. The two take turns on this machine.

    mkdir /tmp/earlier && git archive COMMIT | tar -x -C /tmp/earlier
    python -m benchmarks.overheads /tmp/earlier train-v1.1.json dev-v1.1.json
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent.parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def train(checkout: Path, prefix: Path, flags: list, *, ranks: int = 1, first_step_only: bool = False) -> dict:
    command = [sys.executable, "-m", "squad_job", *flags, "--fsx_prefix", prefix, "--output_dir", prefix / "out"]
    command += ["--run_name", "run", "--restart", "--disable_tqdm", "--precision", "fp32"]
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", ranks] if ranks > 1 else []
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    if not first_step_only:
        environment |= {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "device_compilation_profiler=1"}
    began, log, compilations = time.perf_counter(), [], []
    options = {"cwd": checkout, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(map(str, launcher + command)), text=True, **options) as process:
        for line in process.stdout:
            log.append(line)
            if first_step_only and line.startswith("step=1 "):
                process.kill()
                return {"start": time.perf_counter() - began}
            compilations += [int(time) / 1e6 for time in re.findall(r"Compiled \S+ .*?, compile time: (\d+) us", line)]
    if process.returncode:
        sys.exit("".join(log))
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
    parser.add_argument(
        "--parts", nargs="+", choices=["start", "step", "compiling"], default=["start", "step", "compiling"]
    )
    parser.add_argument("--rounds", type=int, default=3, help="of the start. The others take minutes, and run once")
    flags = parser.parse_args()
    checkouts, figures = (HERE, flags.other_checkout), defaultdict(lambda: defaultdict(list))
    squad = ["--train_file", flags.train_file, "--validation_file", flags.validation_file]

    for _ in range(flags.rounds if "start" in flags.parts else 0):
        for checkout in checkouts:
            with tempfile.TemporaryDirectory() as prefix:
                for cache in ("cold", "warm"):
                    own = [*squad, "--model", MINILM, "--batch_size", 16, "--logging_steps", 1]
                    found = train(checkout, Path(prefix), own, first_step_only=True)
                    figures[f"Command to first step, cache {cache}, in s"][checkout].append(found["start"])
    with tempfile.TemporaryDirectory() as name:
        os.environ["USE_TF"] = "0"
        idle = ["--model", save_idle_model(Path(name, "model")), "--batching", "packed"]
        del os.environ["USE_TF"]
        short = ["--train_file", HERE / "squad_job/demo/train.json", "--max_seq_length", 64, "--doc_stride", 16]
        runs = {
            f"A step on {n} rank{'s' * (n - 1)}, in ms": ("step", n, [*short, "--total_steps", 300]) for n in (1, 2)
        }
        runs["All compiling, in s"] = ("compiling", 1, [*squad, "--total_steps", 100, "--max_eval_samples", 1000])
        for title, (part, ranks, own) in runs.items():
            for checkout in checkouts if part in flags.parts else ():
                found = train(checkout, Path(tempfile.mkdtemp(dir=name)), idle + own, ranks=ranks)
                figures[title][checkout].append(found[part])

    print(f"| Figure | This checkout | {flags.other_checkout.name} | Ratio |\n|---|---|---|---|")
    for title, found in figures.items():
        ours, theirs = (found[checkout] for checkout in checkouts)
        ratio = statistics.median(mine / other for mine, other in zip(ours, theirs, strict=True))
        print(f"| {title} | {statistics.median(ours):.1f} | {statistics.median(theirs):.1f} | {ratio:.2f}× |")


if __name__ == "__main__":
    main()
