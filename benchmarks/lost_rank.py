"""Kills rank 0 of two, and times how long the other takes to end its next step: in an elastic job, and by a restart.

The restart has every advantage. It begins the moment that horovodrun has exited, with warm caches, and from a
checkpoint of the step before the kill. Flags that this does not know go to the job.
"""

import argparse
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.random_kills import DEV, TRAIN, ranks_of
from benchmarks.tables import ratios, spread, table

_KILLED_AFTER = 4


class Launch:
    def __init__(self, launcher_flags: list[str], words: list[str]) -> None:
        command = [sys.executable, "-m", "horovod.runner.launch", *launcher_flags, sys.executable, "-m", "squad_job"]
        self.process = psutil.Popen([*command, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=lambda: [*map(self._lines.put, self.process.stdout), self._lines.put(None)]).start()

    def wait_for(self, pattern: str) -> float:
        seen = []
        while (line := self._lines.get()) is not None:
            if re.search(pattern, line):
                return time.monotonic()
            seen.append(line)
        sys.exit(f"The job ended early:\n{''.join(seen)}")

    def kill_rank_zero(self, checkpoints: Path) -> float:
        while not any(checkpoints.glob(f"*-step{_KILLED_AFTER}.ckpt")):
            if self.process.poll() is not None:
                self.wait_for("(?!)")
            time.sleep(0.01)
        next(rank for rank in ranks_of(self.process) if rank.environ()["HOROVOD_RANK"] == "0").kill()
        return time.monotonic()

    def end(self) -> None:
        self.process.terminate()
        self.process.wait()


def seconds_to_next_step(words: list[str], folder: Path, *, elastic: bool) -> tuple[float, float]:
    """Also the time of the step after that."""
    words = [*words, f"--checkpoint_dir={folder}", f"--output_dir={folder}/output", f"--logging_dir={folder}/logs"]
    hosts = ["--hosts", "localhost:1,127.0.0.1:1", "--network-interface", "lo", "--gloo", "-np", "2"]
    launch = Launch(hosts + ["--min-np", "1"] * elastic, words)
    killed_at = launch.kill_rank_zero(folder)
    if not elastic:
        launch.process.wait()
        launch = Launch(["--gloo", "-np", "1"], words)
    launch.wait_for("is now rank 0" if elastic else "Resuming from")
    first, second = (launch.wait_for(r"step=\d+ ") for _ in range(2))
    launch.end()
    return first - killed_at, second - first


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lost_rank", description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3)
    options, words = parser.parse_known_args()
    usual = {"model": "sentence-transformers/all-MiniLM-L6-v2", "train_file": TRAIN}
    usual |= {"validation_file": DEV, "total_steps": 1000, "logging_steps": 1, "disable_tqdm": True}
    usual |= {"checkpoint_frequency": _KILLED_AFTER, "global_batch_size": 12}
    with tempfile.TemporaryDirectory() as name:
        words = [*(f"--{flag}={value}" for flag, value in usual.items()), f"--fsx_prefix={name}", *words]
        timed: dict[str, list[tuple[float, float]]] = {"Elastic": [], "Restart": []}
        for number in range(options.rounds):
            for kind, own in timed.items():
                own.append(seconds_to_next_step(words, Path(name, f"{kind}{number}"), elastic=kind == "Elastic"))
    waits = {kind: [wait for wait, _ in own] for kind, own in timed.items()}
    rows = [
        [kind, spread(waits[kind]), spread([step for _, step in own]), spread(ratios(waits[kind], waits["Restart"]))]
        for kind, own in timed.items()
    ]
    table("Seconds", ["Job", "From the kill to the end of the next step", "A later step", "Against a restart"], rows)


if __name__ == "__main__":
    main()
