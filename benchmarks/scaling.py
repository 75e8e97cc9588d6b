"""Measures how well an epoch packs and balances with the fused kernels, and projects the scaling to many GPUs.

The projection is arithmetic on the rates that you state, not a measurement. It takes a ring allreduce that does not
overlap with the backward pass, and the slowest rank's slots as the pace.
"""

import argparse
import math

import numpy as np

from benchmarks.speed.workload import prepare_windows
from squad_job.config import Config
from squad_job.data.order import Stream, deal
from squad_job.data.shapes import one_row_grids
from squad_job.data.windows import Windows
from squad_job.model.files.finding import ModelFiles
from squad_job.model.files.tensors import read_tensors

GPUS_IN_A_HOST = 8


def packed_slots(windows: Windows, batch_size: int, ranks: int) -> tuple[int, np.ndarray]:
    """The shapes of a run of three epochs, and the slots [updates, ranks] of its first."""
    size, lengths = batch_size * ranks, windows.lengths
    updates = math.ceil(len(windows) / size)
    grids = one_row_grids(lengths, batch_size=batch_size, ranks=ranks, passes=3 * updates, max_length=384)

    def slots(shard: np.ndarray) -> int:
        return sum(math.prod(grids.place(shard[group])[0]) for group in grids.micro_batches(shard))

    chosen = (Stream.of(windows, 42).update(n, size) for n in range(updates))
    return len(grids.shapes), np.array(
        [[*map(slots, lengths[np.array(deal(each, lengths, ranks))])] for each in chosen]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("--model", default="albert/albert-base-v2")
    parser.add_argument("--fsx_prefix")
    parser.add_argument("--slots_per_second", type=float, default=100e3, help="of one GPU")
    parser.add_argument("--host_bytes_per_second", type=float, default=150e9, help="between one host's GPUs")
    parser.add_argument("--network_bytes_per_second", type=float, default=12.5e9, help="between hosts")
    parser.add_argument("--hop_seconds", type=float, default=20e-6, help="from one host to the next")
    flags = parser.parse_args()
    data = {"train_file": flags.train_file, "validation_file": flags.train_file, "fsx_prefix": flags.fsx_prefix}
    _, windows = prepare_windows(Config(model_name_or_path=flags.model, **data))
    tensors = read_tensors(ModelFiles.find(flags.model).weight_files())
    gradient_bytes = 4 * sum(
        value.size for name, value in tensors.items() if "embeddings." in name or "encoder." in name
    )

    print(f"{len(windows)} windows, {gradient_bytes / 1e6:.0f} MB of gradients\n")
    print("| Batch | GPUs | Shapes | Real slots | Slowest rank | Allreduce | Projected gain |\n" + "|---" * 7 + "|")
    for batch_size in (6, 32):
        for ranks in (1, 8, 64, 512):
            (shapes, slots), hosts = packed_slots(windows, batch_size, ranks), math.ceil(ranks / GPUS_IN_A_HOST)
            bandwidth = flags.host_bytes_per_second if hosts == 1 else flags.network_bytes_per_second
            allreduce = 2 * (ranks - 1) / ranks * gradient_bytes / bandwidth + 2 * (hosts - 1) * flags.hop_seconds
            step = slots.max(1).mean() / flags.slots_per_second + allreduce
            if ranks == 1:
                alone = step
            filled = batch_size * windows.lengths.mean() / slots.mean()
            print(
                f"| {batch_size} | {ranks} | {shapes} | {filled:.0%} | "
                f"{slots.max(1).mean() / slots.mean():.2f}× | {allreduce * 1e3:.1f} ms | {ranks * alone / step:.1f}× |"
            )


if __name__ == "__main__":
    main()
