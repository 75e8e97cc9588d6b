"""Scores a model without training it."""

import logging
from pathlib import Path
from typing import Any

from squad_job import watchdog
from squad_job.cluster import launched_as
from squad_job.config import Config
from squad_job.data.selection import select_examples
from squad_job.files import require_writable
from squad_job.places import Places, default_run_name
from squad_job.training.held_out import HeldOut
from squad_job.training.outputs import publishing_results
from squad_job.training.workbench import Workbench

log = logging.getLogger(__name__)


def evaluate(config: Config, model: Any = None, tokenizer: Any = None) -> dict[str, Any]:
    """Writes the `eval_*` files, and returns the scores on every rank."""
    with watchdog.watching(config.stall_timeout, *launched_as()):
        bench = Workbench(config, model, tokenizer)
        cluster = bench.cluster
        folder = cluster.from_first(lambda: _output_dir(bench, "evaluate"))
        data = bench.prepare(lambda: select_examples(config, training=False))
        held_out = HeldOut(bench, bench.evaluator(bench.execution(training=False)), data.held_out, lambda: None)
        scores = held_out.scores()

        def publish() -> None:
            with publishing_results(folder) as staging:
                held_out.write_results(staging)

        cluster.from_first(publish)
        log.info("The results are in %s", folder)
        return scores


def _output_dir(bench: Workbench, command: str) -> Path:
    config = bench.config
    name = config.run_name or f"{command}-{default_run_name(config)}"
    folder = Places.of(config, bench.model_config.model_type, name).output_dir
    require_writable(folder, "--output_dir")
    return folder
