"""Times a training step on one long window of a real document, and takes the process's peak memory.

python -m benchmarks.long_windows FILE [--lengths 512 2048 8192] [--model answerdotai/ModernBERT-base]
"""

import argparse
import statistics
import sys
from dataclasses import replace

import numpy as np

from squad_job.runtime import libraries

libraries.quiet_libraries()

from benchmarks.speed.__main__ import MODERNBERT  # noqa: E402
from benchmarks.speed.worker import Worker  # noqa: E402
from benchmarks.speed.workload import Turn, prepare_windows  # noqa: E402
from benchmarks.tables import cpu_name, table  # noqa: E402
from squad_job.config import Config  # noqa: E402
from squad_job.data.windows import NO_LABEL  # noqa: E402


def measure(config: Config, steps: int) -> list[str]:
    """In a process of its own. The first step also traces and compiles, so it is not timed."""
    key, windows = prepare_windows(config)
    full = np.flatnonzero((windows.lengths == config.max_seq_length) & (windows.rows["start"] != NO_LABEL))
    if not len(full):
        sys.exit(f"No context in {config.train_file[0]} fills a window of {config.max_seq_length} tokens.")
    chosen = np.array([[max(full, key=lambda window: windows.rows["start"][window] > 0)]])
    worker = Worker("ours.Training", config, key)
    _, *seconds = (worker.timed("train", Turn(chosen, chosen))[0] for _ in range(1 + steps))
    return [f"{statistics.median(seconds):.1f} s", f"{worker.finish():.1f} GB"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.long_windows", description=__doc__)
    parser.add_argument("file", help="questions about long documents, such as CUAD's contracts")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048, 4096, 8192])
    parser.add_argument("--checkpointing", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument("--model", default=MODERNBERT)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, default=1, help="that are timed")
    parser.add_argument("--fsx_prefix")
    flags = parser.parse_args()

    device = Worker("ours.Device")
    gpu, fastest = device.call("describe")
    device.finish()
    config = Config(
        model_name_or_path=flags.model,
        train_file=flags.file,
        validation_file=flags.file,
        fsx_prefix=flags.fsx_prefix,
        precision=fastest if flags.precision == "auto" else flags.precision,
        per_gpu_batch_size=1,
    )
    rows = []
    for length in flags.lengths:
        for switch in flags.checkpointing:
            own = replace(config, max_seq_length=length, gradient_checkpointing=switch == "on")
            rows.append([f"{length:,}", switch, *measure(own, flags.steps)])
            print(*rows[-1], file=sys.stderr, flush=True)
    title = f"One window of `{flags.model}` in {config.precision}, on {gpu or cpu_name()}"
    table(title, ["Tokens", "Checkpointing", "A step", "Peak memory"], rows)


if __name__ == "__main__":
    main()
