"""Runs every contender on the same windows, model, batch and cores, in turns, and prints Markdown tables."""

import argparse
import re
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from squad_job.runtime import libraries

libraries.quiet_libraries()

from benchmarks.release import HERE, RELEASE, release_checkout  # noqa: E402
from benchmarks.speed.commands import run_command, seconds_to_first_step, waiting_share  # noqa: E402
from benchmarks.speed.decoders import SMOLLM2, compare_lora, compare_writing  # noqa: E402
from benchmarks.speed.worker import ConfigOfWorker, Worker  # noqa: E402
from benchmarks.speed.workload import make_turns, prepare_windows, write_sample  # noqa: E402
from benchmarks.tables import OURS, cpu_name, ratios, spread, table  # noqa: E402
from squad_job import read_examples  # noqa: E402
from squad_job.config import Config  # noqa: E402
from squad_job.config.paths import prefix_of  # noqa: E402
from squad_job.config.roles import saved_settings  # noqa: E402
from squad_job.data.reading.datasets import named_file  # noqa: E402
from squad_job.model.files.finding import ModelFiles  # noqa: E402
from squad_job.model.model_types import has_stock_class  # noqa: E402

MINILM, ALBERT = "sentence-transformers/all-MiniLM-L6-v2", "albert/albert-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
REFERENCE, DENSE, PLAIN = "Reference recipe", "Its dense products alone", "With no C++ kernels"
PYTORCH = {
    "PyTorch, padded to the longest": {"grouped": False},
    "PyTorch, grouped by length": {"grouped": True},
    "PyTorch, grouped, `torch.compile`": {"grouped": True, "compiled": True},
    # On a CPU, its fused attention has a slow backward pass in bf16.
    "PyTorch, grouped, plain attention": {"grouped": True, "attention": "eager"},
    "PyTorch, grouped, plain attention, layers compiled": {"grouped": True, "attention": "eager", "by_layer": True},
}
PARTS = ("minilm", "albert", "modernbert", "lora", "generation", "evaluation", "command")


def _shared_settings(config: Config) -> dict:
    """Returns the settings that these benchmarks choose, which the last release has too."""
    names = ("model_name_or_path", "per_gpu_batch_size", "precision", "fsx_prefix", "train_file", "validation_file")
    return {name: value for name in (*names, "disable_tqdm") if (value := saved_settings(config)[name]) is not None}


def compare_training(config: Config, precisions: list[str], *, steps: int, rounds: int, only: str) -> None:
    key, windows = prepare_windows(config)
    turns = make_turns(windows.lengths, batch_size=config.per_gpu_batch_size, steps=steps, rounds=rounds)
    contenders = {OURS: ("ours", {}), DENSE: ("dense", {}), PLAIN: ("ours", {"instruction_set": "plain"})}
    contenders |= {RELEASE: ("ours", {"checkout": release_checkout()})} if release_checkout() else {}
    contenders |= {name: ("pytorch", options) for name, options in PYTORCH.items()}
    entries = [(name, module, each, options) for each in precisions for name, (module, options) in contenders.items()]
    if "fp32" in precisions and has_stock_class(ModelFiles.find(config.model_name_or_path).config().model_type):
        entries += [(REFERENCE + ", XLA" * xla, "reference", "fp32", {"xla": xla}) for xla in (False, True)]
    workers = {}
    for name, module, precision, options in entries:
        if name == OURS or re.search(only, name):
            print(f"Warming up {name} in {precision}", file=sys.stderr, flush=True)
            own = replace(config, precision=precision)
            own = ConfigOfWorker(**_shared_settings(own)) if name == RELEASE else own
            worker = workers[name, precision] = Worker(f"{module}.Training", own, key, **options)
            assert name != RELEASE or np.array_equal(worker.call("lengths"), windows.lengths), "Its windows differ."
            worker.call("warm_up", turns)

    rates: dict[tuple[str, str], list[float]] = {entry: [] for entry in workers}
    for turn in turns:
        for entry, worker in workers.items():
            rates[entry].append(turn.grouped.size / worker.timed("train", turn)[0])

    rows = []
    for (name, precision), worker in workers.items():
        lead = spread(ratios(rates[OURS, precision], rates[name, precision]), "×") if name != OURS else ""
        rows.append([name, precision, spread(rates[name, precision]), lead, f"{worker.finish():.2f} GB"])
    tokens = statistics.mean(windows.lengths[turn.grouped].mean() for turn in turns)
    table(
        f"Training `{config.model_name_or_path}` at batch {config.per_gpu_batch_size}, {tokens:.0f} tokens a window",
        ["Contender", "Precision", "Windows a second", "Ours against it", "Peak memory"],
        rows,
    )


def compare_evaluation(config: Config, *, questions: int, rounds: int) -> None:
    workers = {
        OURS: Worker("ours.Evaluation", config),
        "PyTorch, grouped by length": Worker("pytorch.Evaluation", config),
    }
    rates: dict[str, list[float]] = {name: [] for name in workers}
    with tempfile.TemporaryDirectory() as folder:
        sample, few = Path(folder, "sample.json"), Path(folder, "few.json")
        questions = write_sample(config.validation_file[0], sample, questions)
        write_sample(config.validation_file[0], few, questions if config.batching == "packed" else 64)
        for worker in workers.values():
            worker.call("score", str(few))
        for _ in range(rounds):
            for name, worker in workers.items():
                rates[name].append(questions / worker.timed("score", str(sample))[0])
    rows = [
        [
            name,
            spread(rates[name], digits=1),
            spread(ratios(rates[OURS], rates[name]), "×") if name != OURS else "",
            f"{worker.finish():.2f} GB",
        ]
        for name, worker in workers.items()
    ]
    header = ["Contender", "Questions a second", "Ours against it", "Peak memory"]
    table(
        f"Evaluating `{config.model_name_or_path}` on {questions} questions in fp32, from file to scores", header, rows
    )


def time_the_command(config: Config, *, on_gpu: bool, steps: int, rounds: int) -> None:
    prepare_windows(config)
    checkouts = [HERE, *filter(None, [release_checkout()])]
    starts = [[seconds_to_first_step(_shared_settings(config), each) for each in checkouts] for _ in range(rounds + 1)]
    ours, *released = zip(*starts[1:], strict=True)  # The first round has filled the caches.
    rows = [["From the command to the end of its first step", spread(ours, " s", 1)]]
    rows += [[f"The same, as a multiple of {RELEASE}'s", spread(ratios(ours, each), "×")] for each in released]
    config = replace(config, total_steps=steps + 1, max_eval_samples=1)
    try:
        pairs = [[run_command(config, ranks=ranks, core_each=not on_gpu) for ranks in (1, 2)] for _ in range(rounds)]
    except RuntimeError as error:  # as with one GPU
        print(f"Two ranks did not run: {error}", file=sys.stderr)
        pairs = [[run_command(config)] for _ in range(rounds)]
    else:
        gains = [two["tokens_per_second"] / one["tokens_per_second"] for one, two in pairs]
        rows.append([f"Two ranks against one, with a {'GPU' if on_gpu else 'core'} each", spread(gains, "×")])
    rows.append(["Waiting for data, logging and saving", spread([100 * waiting_share(p[-1]) for p in pairs], "%")])
    table(f"The whole command, with `{config.model_name_or_path}`", ["Figure", "Value"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("make bench FLAGS=...", description=__doc__)
    parser.add_argument("--train_file", help="default: SQuAD v1.1's, downloaded")
    parser.add_argument("--validation_file", help="in SQuAD v1.1's format")
    parser.add_argument("--fsx_prefix")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", default="", help="a regular expression for the training contenders to run")
    parser.add_argument("--precisions", nargs="+", help="for training. Default: fp32, and what `auto` picks")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", help="in place of MiniLM")
    parser.add_argument("--peer_python", default=sys.executable, help="of an environment with PyTorch and squad_job")
    flags = parser.parse_args()
    Worker.peer_python = flags.peer_python

    config = Config(fsx_prefix=flags.fsx_prefix, model_name_or_path=flags.model or MINILM, per_gpu_batch_size=16)
    train, dev = (
        Path(given or named_file("squadv1", split, prefix_of(config))).absolute()  # The release runs in another folder.
        for given, split in ((flags.train_file, "train"), (flags.validation_file, "dev"))
    )
    config = replace(config, fsx_prefix=prefix_of(config).absolute())
    config = replace(config, train_file=train, validation_file=dev, precision="fp32", disable_tqdm=True)
    device, torch = Worker("ours.Device"), Worker("pytorch.OnPyTorch")
    gpu, fastest = device.call("describe")
    if bool(gpu) != (torch.call("device") == "cuda"):
        sys.exit("Only one of TensorFlow and PyTorch sees a GPU. Install both with CUDA, or set CUDA_VISIBLE_DEVICES=")
    device.finish(), torch.finish()
    print(f"On {gpu or cpu_name()}, where `--precision auto` is {fastest}. Medians of {flags.rounds}, with the range.")

    longer, precisions = 16 if gpu else 1, flags.precisions or list(dict.fromkeys(["fp32", fastest]))
    if "minilm" in flags.parts:
        compare_training(config, precisions, steps=3 * longer, rounds=flags.rounds, only=flags.peers)
    if "albert" in flags.parts:
        albert = replace(config, model_name_or_path=ALBERT, per_gpu_batch_size=6)
        compare_training(albert, precisions, steps=2 * longer, rounds=flags.rounds, only=flags.peers)
    if "modernbert" in flags.parts:
        modernbert = replace(config, model_name_or_path=MODERNBERT, per_gpu_batch_size=32 if gpu else 6)
        # Each contender holds 2.4 GB between its turns, and compiling the whole model takes minutes for each shape.
        peers = flags.peers or "dense|by length|plain"
        for precision in precisions:
            compare_training(modernbert, [precision], steps=2 * longer, rounds=flags.rounds, only=peers)
    for precision in precisions:
        decoder = replace(config, model_name_or_path=SMOLLM2, per_gpu_batch_size=8, precision=precision)
        if "lora" in flags.parts:
            compare_lora(replace(decoder, lora_rank=8), steps=2 * longer, rounds=flags.rounds, only=flags.peers)
        if "generation" in flags.parts:
            compare_writing(decoder, read_examples(dev), questions=32 * longer, rounds=flags.rounds)
    if "evaluation" in flags.parts:
        batching = "packed" if gpu else "auto"
        compare_evaluation(replace(config, batching=batching), questions=400 * longer, rounds=flags.rounds)
    if "command" in flags.parts:
        time_the_command(config, on_gpu=bool(gpu), steps=4 * longer, rounds=flags.rounds)


if __name__ == "__main__":
    main()
