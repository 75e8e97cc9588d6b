"""Which run a command means."""

import logging
from dataclasses import replace
from pathlib import Path

from squad_job.config import Config
from squad_job.places import RECORD, Places, default_run_name
from squad_job.training.checkpoints import Checkpoint, CheckpointFolder
from squad_job.training.outputs import read_record
from squad_job.training.plan import BatchSplit

log = logging.getLogger(__name__)


def find_places(config: Config, model_type: str, ranks: int) -> Places:
    """The default name depends on one rank's share of the batch, so that a resume on fewer ranks keeps its name.

    A user who changes the ranks and the batch size together, to keep the global batch, means the same run too. Such a
    command takes over an unfinished run that was begun with another share.
    """
    own = Places.of(config, model_type, config.run_name or default_run_name(config))
    if config.run_name or _checkpoints(own).steps() or _output_record(own).get("run_name") == own.run_name:
        return own
    global_batch = BatchSplit.of(config, ranks).global_batch
    for share in (share for share in range(1, global_batch + 1) if global_batch % share == 0):
        name = default_run_name(replace(config, per_gpu_batch_size=share, gradient_accumulation_steps=1))
        other = Places.of(config, model_type, name)
        checkpoint = _checkpoints(other).glimpse()
        if checkpoint and checkpoint.progress.global_batch == global_batch:
            taken_over = own.run_name in (
                checkpoint.record.get("default_name"),
                _output_record(other).get("default_name"),
            )
            if taken_over or not (config.restart or _has_finished(checkpoint)):
                log.info("The run %s has these settings and this global batch, so this command continues it", name)
                return other
    return own


def _has_finished(checkpoint: Checkpoint) -> bool:
    """Looks in the output folder that the run itself was given."""
    output_dir = checkpoint.record.get("output_dir")
    return bool(output_dir and read_record(Path(output_dir) / RECORD).get("finished"))


def _checkpoints(places: Places) -> CheckpointFolder:
    return CheckpointFolder(places.checkpoint_dir, places.run_name)


def _output_record(places: Places) -> dict:
    return read_record(places.output_dir / RECORD)
