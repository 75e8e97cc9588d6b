"""Times our training step beside the reference recipe's, in fp32. It takes the job's own flags.

The two share one process, so they have the same cores, allocator and kernels. They take turns on the same batches,
so a machine whose speed drifts treats them alike. The first step of each traces the graph, and is not timed.
"""

import statistics
import sys
import time
from typing import Any

from squad_job import runtime
from squad_job.flags import Parser, make_config
from squad_job.program import run_as_program

SETTINGS = {
    "model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
    "dataset": "squadv1",
    "per_gpu_batch_size": 16,
    "total_steps": 8,
    "precision": "fp32",
}


def compare() -> dict[str, Any]:
    parser = Parser("benchmarks/train_speed.py", "%(prog)s [flags]", __doc__)
    parser.add_settings()
    config = make_config(SETTINGS | parser.parse(sys.argv[1:]))
    cluster = runtime.start()
    import reference_recipe

    from squad_job.data.order import update_windows
    from squad_job.data.selection import select_examples
    from squad_job.training.plan import BatchSplit
    from squad_job.training.signals import Request
    from squad_job.training.step import TrainStep
    from squad_job.training.workbench import Workbench

    bench = Workbench(config)
    windows = bench.prepare(lambda: select_examples(config, training=True)).train.windows
    execution, size = bench.execution(training=True), config.per_gpu_batch_size
    step = TrainStep(bench.load_model(), config, execution, BatchSplit(1, size, 1), cluster)
    reference = reference_recipe.make_step(Workbench(config).load_model(), windows, config.max_seq_length)
    contenders = {
        "squad_job": lambda chosen, update: step([execution.batch(windows, chosen, size)], update, 3e-5, Request(0)),
        "reference": lambda chosen, update: reference(chosen),
    }

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    lengths: list[int] = []
    for update in range(config.total_steps + 1):
        chosen = update_windows(update, global_batch=size, window_count=len(windows), seed=config.seed)
        for name, train_on in contenders.items():
            began = time.perf_counter()
            train_on(chosen, update)
            seconds[name] += [time.perf_counter() - began] if update else []
        lengths += windows.lengths[chosen].tolist() if update else []

    ratios = [theirs / ours for ours, theirs in zip(seconds["squad_job"], seconds["reference"], strict=True)]
    return {
        "windows_per_second": {name: round(len(lengths) / sum(times), 2) for name, times in seconds.items()},
        "ratio": round(sum(seconds["reference"]) / sum(seconds["squad_job"]), 2),
        "ratio_range_by_step": [round(min(ratios), 2), round(max(ratios), 2)],
        "tokens_in_a_timed_window": round(statistics.mean(lengths), 1),
        "tokens_in_a_window_of_the_data": round(float(windows.lengths.mean()), 1),
    }


if __name__ == "__main__":
    run_as_program(compare)
