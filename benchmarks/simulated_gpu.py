"""Measures what the host does to a GPU, by running the real command on the simulated one.

step        Trains with kernels that take no time, which leaves only the host's. Then trains with kernels timed so that
            a step takes --step_ms, which shows whether the host keeps the device busy.
allreduce   Trains on two ranks with those kernels, and shows how much of the allreduce's time they hide.
generation  Counts the launches that a further token adds to a batch of answers.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tables import cpu_name, ratios, spread, table
from tests.simulated_gpu import RUN
from tests.simulated_gpu.trace import Steps, Trace

WARM_UP, MEASURED = 50, 300
TOKENS = (8, 24)
Figures = dict[tuple[str, str], float]  # by their heading and unit


@dataclass(frozen=True)
class Job:
    checkout: Path
    words: list[str]

    def run(self, *words: str, ranks: int = 1, **settings: float) -> Trace:
        launcher = ["horovodrun", "--gloo", "-np", str(ranks)] if ranks > 1 else []
        command = [RUN, *launcher, sys.executable, "-m", "squad_job", *words, *self.words]
        with tempfile.TemporaryDirectory() as traces:
            variables = {f"SIMULATED_GPU_{name}": str(value) for name, value in settings.items()}
            variables |= {"SIMULATED_GPU_TRACES": traces, "SIMULATED_GPUS": str(ranks)}
            # Triton's products would take an older release minutes to tune, and make no difference to the host.
            variables["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false"
            done = subprocess.run(
                command, cwd=self.checkout, env=os.environ | variables, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stderr)
            return Trace.all_in(Path(traces))[0]

    def train(self, ranks: int = 1, **settings: float) -> Steps:
        total = WARM_UP + MEASURED + 10
        quiet = (f"--{flag}=0" for flag in ("logging_steps", "validate_frequency", "checkpoint_frequency"))
        trace = self.run("--restart", f"--total_steps={total}", "--max_eval_samples=1", *quiet, ranks=ranks, **settings)
        return trace.steps(WARM_UP, WARM_UP + MEASURED, of=total)


def step(job: Job, flags: argparse.Namespace) -> Figures:
    instant = job.train()
    timed = job.train(KERNEL_US=1e3 * flags.step_ms / instant.kernels_in_each)
    return {
        ("The device is idle", "%"): 100 * timed.idle_share,
        ("Copies to the device in a step", ""): timed.in_each("copy to device"),
        ("The host's time for a step", " ms"): instant.milliseconds,
    }


def allreduce(job: Job, flags: argparse.Namespace) -> Figures:
    """Whenever the device is idle, even for the host's sake, that counts as the allreduce's time showing."""
    instant, slower = job.train(ranks=2), flags.slower
    link = flags.link_gb_s / (2 * (flags.ring - 1) / flags.ring)  # So two ranks take as long as the whole ring would.
    kernel_us = 1e3 * flags.step_ms / instant.kernels_in_each
    timed = job.train(ranks=2, KERNEL_US=kernel_us * slower, LINK_GB_S=link / slower)
    on_the_link = sum(int(event.detail) for event in timed.of("ncclAllReduce")) / timed.count / link / 1e6
    return {
        ("The host's time for a step", " ms"): instant.milliseconds / slower,
        ("Allreduces in a step", ""): timed.in_each("ncclAllReduce"),
        ("Their time", " ms"): on_the_link,
        ("Hidden", "%"): 100 * (1 - timed.idle_share * timed.milliseconds / slower / on_the_link),
        ("A step", " ms"): timed.milliseconds / slower,
    }


def generation(job: Job, _: argparse.Namespace) -> Figures:
    """No answer ends early here, as every token is number 0."""
    few, many = (job.run("evaluate", "--max_eval_samples=4", f"--max_new_tokens={count}") for count in TOKENS)

    def for_a_token(*kinds: str) -> float:
        return (len(many.of(*kinds)) - len(few.of(*kinds))) / (TOKENS[1] - TOKENS[0])

    return {
        ("Copies to and from the device", ""): for_a_token("copy to device", "copy to host"),
        ("Launches for a token", ""): for_a_token("graph", "kernel", "fill", "copy on device"),
    }


PARTS = {part.__name__: part for part in (step, allreduce, generation)}


def main() -> None:
    parser = argparse.ArgumentParser(
        "make bench-simulated-gpu FLAGS=...", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", choices=PARTS, default="step")
    parser.add_argument("--against", type=Path, help="a checkout of another release, to run in turns with this one")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step_ms", type=float, default=10, help="that a step's kernels take")
    parser.add_argument("--link_gb_s", type=float, default=150, help="between GPUs")
    parser.add_argument("--ring", type=int, default=8, help="the GPUs that the two ranks stand for")
    parser.add_argument(
        "--slower", type=float, default=1, help="slows those ranks' devices, to stand for a faster host"
    )
    parser.epilog = "Any other flag is the job's, such as --model, --batch_size or --train_file with an absolute path."
    flags, words = parser.parse_known_args()
    checkouts = {"This checkout": Path(__file__).parent.parent}
    checkouts |= {flags.against.name: flags.against} if flags.against else {}

    rounds: dict[str, list[Figures]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(flags.rounds):
            for name, checkout in checkouts.items():
                job = Job(checkout, [*words, "--fsx_prefix", str(Path(folder, name))])
                rounds[name].append(PARTS[flags.part](job, flags))
    columns = list(rounds["This checkout"][0])
    last = {name: [figures[columns[-1]] for figures in own] for name, own in rounds.items()}
    rows = [
        [
            name,
            *(spread([figures[heading, unit] for figures in own], unit) for heading, unit in columns),
            spread(ratios(last["This checkout"], last[name]), "×", digits=3),
        ]
        for name, own in rounds.items()
    ]
    header = ["Code", *(heading for heading, _ in columns), "Ours against it"]
    table(f"On the simulated GPU, with the host on {cpu_name()}", header, rows)


if __name__ == "__main__":
    main()
