"""Figures of the whole command: its start, its scaling from one rank to two, and its share of waiting."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from squad_job.config import Config
from squad_job.config.paths import cache_dir_of
from squad_job.config.roles import saved_settings
from squad_job.runtime.files import write_json


def seconds_to_first_step(settings: dict, checkout: Path) -> float:
    """Starts a checkout's command with these settings, and ends it once it has logged a step."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_json(folder / "config.json", settings | _places(folder) | {"logging_steps": 1})
        command = [sys.executable, "-m", "squad_job", "--config", str(folder / "config.json")]
        began, log = time.perf_counter(), ""
        with subprocess.Popen(
            command, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as job:
            for line in job.stdout:
                log += line
                if line.startswith("step=1 "):
                    job.kill()
                    return time.perf_counter() - began
        raise RuntimeError(log)


def _places(folder: Path) -> dict[str, str]:
    return {flag: str(folder / flag) for flag in ("output_dir", "checkpoint_dir", "logging_dir")}


def run_command(config: Config, *, ranks: int = 1, core_each: bool = False) -> dict:
    """Trains to the end, and returns the results."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = (
            saved_settings(config) | _places(folder) | {"cache_dir": str(cache_dir_of(config)), "logging_steps": 1}
        )
        write_json(folder / "config.json", settings)
        command = [sys.executable, "-m", "squad_job", "--config", str(folder / "config.json")]
        if ranks > 1:
            command = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(ranks), *command]
        if core_each:
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
            command = [shutil.which("taskset"), "--cpu-list", cores, *command]

        finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if finished.returncode:
            raise RuntimeError(finished.stdout)
        return json.loads((folder / "output_dir" / "train_results.json").read_text())


def waiting_share(results: dict) -> float:
    """For the default cadence. This run logged at every step, and saved once, waiting for the whole write."""
    defaults = Config()
    step = results["global_batch"] / results["windows_per_second"]
    data, log = (results[f"{chore}_seconds"] / results["steps"] for chore in ("data_wait", "logging"))
    waiting = data + log / defaults.logging_steps + results["saving_seconds"] / defaults.checkpoint_frequency
    return waiting / (step + waiting)
