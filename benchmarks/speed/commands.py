"""Figures of the whole command: its start, its scaling from one rank to two, and its share of waiting."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from squad_job.config import Config
from squad_job.config.paths import cache_dir_of
from squad_job.config.roles import saved_settings
from squad_job.runtime.files import write_json


@dataclass(frozen=True)
class Run:
    seconds_to_first_step: float
    results: dict


def run_command(config: Config, *, ranks: int = 1, core_each: bool = False) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        places = {flag: str(folder / flag) for flag in ("output_dir", "checkpoint_dir", "logging_dir")}
        settings = saved_settings(config) | places | {"cache_dir": str(cache_dir_of(config)), "logging_steps": 1}
        write_json(folder / "config.json", settings)
        command = [sys.executable, "-m", "squad_job", "--config", str(folder / "config.json")]
        if ranks > 1:
            command = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(ranks), *command]
        if core_each:
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
            command = [shutil.which("taskset"), "--cpu-list", cores, *command]

        metrics, began = folder / "logging_dir" / "metrics.jsonl", time.perf_counter()
        with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.05)
            started = time.perf_counter() - began
        if process.returncode:
            raise RuntimeError((folder / "log").read_text())
        return Run(started, json.loads((folder / "output_dir" / "train_results.json").read_text()))


def waiting_share(run: Run) -> float:
    """For the default cadence. This run logged at every step, and saved once, waiting for the whole write."""
    results, defaults = run.results, Config()
    step = results["global_batch"] / results["windows_per_second"]
    data, log = (results[f"{chore}_seconds"] / results["steps"] for chore in ("data_wait", "logging"))
    waiting = data + log / defaults.logging_steps + results["saving_seconds"] / defaults.checkpoint_frequency
    return waiting / (step + waiting)
