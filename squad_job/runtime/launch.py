"""Reads what a launcher has told this process about its rank."""

import os

# For horovodrun's Gloo, Open MPI, MPICH and srun. SLURM_NTASKS is also set in a batch script that starts one process.
_LAUNCHERS = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def launched_as() -> tuple[int, int]:
    """Returns the rank and the world size that the launcher gave this process (most recently, in an elastic job)."""
    for rank, size in _LAUNCHERS:
        if size in os.environ:
            return int(os.environ.get(rank, 0)), int(os.environ[size])
    return 0, 1


def is_elastic_launch() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def may_have_other_ranks() -> bool:
    """Tells whether there are other ranks, or may be later, as in an elastic job."""
    return launched_as()[1] > 1 or is_elastic_launch()
