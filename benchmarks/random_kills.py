"""Kills a two-rank run with SIGKILL at random moments, and checks that it ends bit for bit like one left alone.

A kill hits rank 0, rank 1 or both: during start-up, during a save, or at a random time after a few steps.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from squad_job import demo

TRAIN, DEV = Path(__file__).parents[1] / "tests" / "train.json", Path(demo.__file__).with_name("dev.json")
STEPS_A_LIFE = 5


class Job:
    def __init__(self, prefix: Path, name: str, model: str, steps: int) -> None:
        self.checkpoints, self.logs, self.output = (prefix / name / part for part in ("checkpoints", "logs", "output"))
        self._log = prefix / f"{name}.log"
        flags = {
            "model": model,
            "train_file": TRAIN,
            "validation_file": DEV,
            "cache_dir": prefix / name / "cache",
            "checkpoint_dir": self.checkpoints,
            "logging_dir": self.logs,
            "output_dir": self.output,
            "run_name": "run",
            "total_steps": steps,
            "learning_rate": 5e-4,
            "precision": "fp32",
            "checkpoint_frequency": 2,
            "evaluate_frequency": 7,
            "logging_steps": 1,
        }
        launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2"]  # as `ranks_of` expects
        self._command = [*launcher, sys.executable, "-m", "squad_job", *(f"--{k}={v}" for k, v in flags.items())]

    def start(self) -> psutil.Popen:
        with self._log.open("w") as log:
            return psutil.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)

    def finish(self) -> None:
        if self.start().wait():
            sys.exit(f"The job failed:\n{self._log.read_text()}")

    def wait_until(self, launcher: psutil.Popen, condition: Callable[[], object], poll: float) -> None:
        while not condition():
            if launcher.poll() is not None:
                sys.exit(f"The job ended before it was killed:\n{self._log.read_text()}")
            time.sleep(poll)

    def is_saving(self) -> bool:
        return any(self.checkpoints.glob(".*.ckpt.*.partial"))

    def has_begun(self) -> bool:
        return "Run run:" in self._log.read_text()

    def saved_step(self) -> int:
        return max((int(path.stem.removeprefix("run-step")) for path in self.checkpoints.glob("run-*.ckpt")), default=0)

    def logged_step(self) -> int:
        with suppress(FileNotFoundError):
            return (self.logs / "metrics.jsonl").read_text().count("\n")
        return 0

    def metrics(self) -> list[dict[str, float]]:
        lines = map(json.loads, (self.logs / "metrics.jsonl").read_text().splitlines())
        return [{tag: value for tag, value in line.items() if "second" not in tag} for line in lines]


def ranks_of(launcher: psutil.Popen) -> list[psutil.Process]:
    ranks = []
    for child in launcher.children(recursive=True):
        with suppress(psutil.Error):
            if child.cmdline()[1:3] == ["-m", "squad_job"] and "HOROVOD_RANK" in child.environ():
                ranks.append(child)
    return ranks


def kill_once(job: Job, chance: random.Random, *, after_a_save: bool) -> str:
    """Returns what the job was doing, going by what it left on the disk."""
    saved = job.saved_step()
    target = saved + chance.randint(1, STEPS_A_LIFE - 2)
    aim = chance.choices(["start-up", "save", "any time"], [1, 2, 3])[0]
    launcher = job.start()
    job.wait_until(launcher, lambda: len(ranks_of(launcher)) >= 2, 0.2)
    victims = chance.sample(ranks_of(launcher), chance.randint(1, 2))
    if aim == "start-up":
        deadline = time.monotonic() + chance.uniform(0, 8)
        job.wait_until(launcher, lambda: job.has_begun() or time.monotonic() > deadline, 0.05)
    else:
        job.wait_until(launcher, lambda: job.has_begun() and job.logged_step() >= target, 0.02)
        if after_a_save:
            job.wait_until(launcher, lambda: job.saved_step() > saved, 0.02)
        if aim == "save":
            job.wait_until(launcher, job.is_saving, 0.005)
            victims = ranks_of(launcher)
        time.sleep(chance.uniform(0, 0.1 if aim == "save" else 0.3))
    for victim in victims:
        victim.kill()
    launcher.wait()
    return "start-up" if aim == "start-up" else "saving" if job.is_saving() else "training or evaluating"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    options = parser.parse_args()
    chance, steps = random.Random(options.seed), (options.kills + 2) * STEPS_A_LIFE

    with tempfile.TemporaryDirectory() as folder:
        calm, harried = (Job(Path(folder), name, options.model, steps) for name in ("calm", "harried"))
        calm.finish()
        moments: Counter[str] = Counter()
        resumed_from = set()
        for kill in range(1, options.kills + 1):
            # A save can take longer than a life, and then the run would never have a checkpoint to resume from.
            moments[moment := kill_once(harried, chance, after_a_save=kill % 2 == 0)] += 1
            print(f"kill {kill}: {moment}; the newest checkpoint is of step {harried.saved_step()}", file=sys.stderr)
            resumed_from.add(harried.saved_step())
        if not any(resumed_from):
            sys.exit("Every kill came before the first checkpoint, so no resume was tried. Raise --kills.")
        harried.finish()

        def same(path_in: Callable[[Job], Path]) -> bool:
            return path_in(calm).read_bytes() == path_in(harried).read_bytes()

        equal = {
            "weights": same(lambda job: job.output / "model.safetensors"),
            "optimizer": same(lambda job: job.checkpoints / f"run-step{steps}.ckpt" / "optimizer.safetensors"),
            "answers": same(lambda job: job.output / "eval_nbest_predictions.json"),
            "metrics": calm.metrics() == harried.metrics(),
        }
    result = {"steps": steps, "kills": moments, "resumed_from": sorted(resumed_from), "bit_for_bit_equal": equal}
    print(json.dumps(result, indent=2))
    sys.exit(0 if all(equal.values()) else 1)


if __name__ == "__main__":
    main()
